"""Real builds of one failing model, and what must be equal between any two of them."""

import json
import subprocess
import sys
import time

from tests.workspace import BAD, QUICK, Workspace

MANY_OPS = f"{BAD} + sum(x[..., :n].sum() for n in range(1, 13))"


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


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
        command = ["ttchop", "build", "model.py", *QUICK, "--json", "--dir", self.out, *flags]
        return subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=self.path,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process, code=1):
        """What `--json` printed, with stderr as `err`."""
        try:
            out, err = process.communicate(timeout=900)
        finally:
            process.kill()
        assert process.returncode == code, out + err
        assert "Traceback" not in err, err
        return json.loads(out or "{}") | {"err": err}

    def build(self, *flags, code=1):
        return self.finish(self.start(*flags), code)
