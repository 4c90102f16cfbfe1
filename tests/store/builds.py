"""Real builds of one failing model, and what must be equal between any two of them."""

import json
import sys

from tests.workspace import BAD, QUICK, Workspace

MANY_OPS = f"{BAD} + sum(x[..., :n].sum() for n in range(1, 13))"


def answer(result):
    return {name: result[name] for name in ("passed", "evidence", "complete", "modules", "findings")}


def work(result):
    return result["work"]["modules_exported"], result["work"]["ops_tested"]


def programs(result):
    return result["work"]["ops_tested"] + result["work"]["ops_reused"]


def warnings_in(text):
    return [line for line in text.splitlines() if line.startswith("warning: ")]


def ir_files(folder):
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.mlir")}
    assert files
    return files


class Site(Workspace):
    def __init__(self, home):
        super().__init__(home)
        self.store, self.out = home / "store", home / "out"
        self.model(MANY_OPS)

    def start(self, *flags):
        """Returns a context manager for a build that runs in the background."""
        command = ["ttchop", "build", "model.py", *QUICK, "--json", "--dir", self.out, *flags]
        return self.started(sys.executable, "-m", *command)

    def finish(self, process, code=1):
        """Waits for a build, and returns what `--json` printed, with stderr as `err`."""
        out, err = process.communicate()
        assert process.returncode == code, out + err
        assert "Traceback" not in err, err
        return json.loads(out or "{}") | {"err": err}

    def build(self, *flags, code=1):
        with self.start(*flags) as process:
            return self.finish(process, code)
