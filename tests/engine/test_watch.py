"""`watch` says what `build` would, and waits for the right files."""

import json
import signal
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.engine.project import BAD, failures, net
from tests.targets.programs import ADD
from tests.workers.test_fork_server import running
from tests.workspace import QUICK, WITHOUT_RESIDENTS, read_until
from ttchop.frontends.worker.load.leading_imports import leading_imports

FAILED = [("unsupported", "block.suspect")]


@contextmanager
def watching(project, *arguments):
    """Yields a function that waits for the next build, and returns its result or its error."""

    def built():
        said = read_until(process.stderr, "Watching")
        return said if "error:" in said else json.loads(read_until(process.stdout, "}"))

    with project.started(sys.executable, "-m", "ttchop", "watch", "--json", *QUICK, *arguments) as process:
        yield built


def save(project, name, text):
    """Replaces a file in one step, so that no build sees half of it."""
    project.write("saving", text).rename(project.path / name)


@pytest.mark.slow
def test_without_shared_residents_it_keeps_its_own_until_it_ends(project):
    def residents():
        below = psutil.Process(watcher.pid).children()
        return [one.pid for one in below if "ttchop.workers.server" in " ".join(one.cmdline())]

    project.env |= WITHOUT_RESIDENTS
    save(project, "add.mlir", ADD)
    with project.started(sys.executable, "-m", "ttchop", "watch", "--ir=add.mlir", *QUICK) as watcher:
        read_until(watcher.stderr, "Watching")
        first = residents()
        save(project, "add.mlir", ADD.replace("stablehlo.add", "stablehlo.subtract"))
        read_until(watcher.stderr, "Watching")
        assert len(first) == 2 and residents() == first
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait() == 130
    assert not running(first)


@pytest.mark.slow
def test_it_waits_after_files_of_its_own_and_for_the_repair_of_what_killed_the_worker(project):
    load = """
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), folder + '/w.pt')
            model.load_state_dict(torch.load(folder + '/w.pt'))
    """
    counts = "loads = Path(os.environ['TTCHOP_TEST_LOADS'])\nloads.write_text(loads.read_text() + 'x')"
    loads = project.path.parent / "loads"
    loads.touch()
    project.env["TTCHOP_TEST_LOADS"] = str(loads)
    top = f"import tempfile\nfrom pathlib import Path\n{counts}\nimport ops"
    save(project, "model.py", net("ops.apply(x)", top, load=load))
    save(project, "ops.py", "import os\nos._exit(7)")
    save(project, "data", "damaged")
    crash = "import ctypes, os\nif os.system('grep -q whole data'): ctypes.string_at(0)\napply = abs"
    with watching(project, "model.py") as built:
        assert "exit code 7" in built()
        save(project, "ops.py", crash)
        assert "SIGSEGV" in built()
        save(project, "data", "whole")
        assert built()["passed"]
        save(project, "ops.py", f"apply = lambda x: {BAD}")
        assert failures(built()) == FAILED
        assert loads.read_text() == "xxxx"


@pytest.mark.slow
def test_an_error_of_the_store_does_not_end_it(project):
    save(project, "add.mlir", ADD)
    with watching(project, "--ir", "add.mlir") as built:
        assert built()["passed"]
        runs = Path(project.env["TTCHOP_CACHE_DIR"], "runs")
        runs.rename(runs.with_name("aside"))
        runs.touch()
        save(project, "add.mlir", ADD + "\n")
        assert "error:" in built()
        runs.unlink()
        runs.with_name("aside").rename(runs)
        save(project, "add.mlir", ADD)
        assert built()["passed"]


LEADING = {
    "libraries": (
        {"model": '"""Doc."""\nimport json, os.path as p\nfrom csv import reader, writer'},
        ["import json", "import os.path", "from csv import reader", "from csv import writer"],
    ),
    "an assignment to a module": ({"model": "import json\njson.loads = None\nimport wave"}, ["import json"]),
    "a call": ({"model": "print()\nimport wave"}, []),
    "a class": ({"model": "class A(B): pass\nimport wave"}, []),
    "a decorator": ({"model": "@patch\ndef f(): pass\nimport wave"}, []),
    "a default that is computed": ({"model": "def f(x=patch()): pass\nimport wave"}, []),
    "a helper of functions": (
        {"model": "import helper, wave", "helper": "import csv, model\ndef f(x: int = 1): patch()"},
        ["import csv", "import wave"],
    ),
    "a helper that patches": (
        {"model": "import helper, wave", "helper": "import csv\npatch()"},
        ["import csv"],
    ),
    "a package's own code": (
        {"model": "import pkg.a", "pkg/__init__": "patch()", "pkg/a": "import wave"},
        [],
    ),
    "a submodule by its name": (
        {
            "model": "from pkg import a\nimport wave",
            "pkg/a": "from . import b",
            "pkg/b": "import csv\npatch()",
        },
        ["import csv"],
    ),
    "a file that shadows a library": ({"model": "import colorsys, wave", "colorsys": "patch()"}, []),
    "a missing module": ({"model": "import csv, missing, wave"}, ["import csv"]),
    "a syntax error": ({"model": "import csv, helper, wave", "helper": "def f(:"}, ["import csv"]),
    "a model in a package": ({"model": "import wave\nfrom . import a", "__init__": "patch()"}, []),
}


@pytest.mark.parametrize("name", LEADING)
def test_only_imports_that_nothing_can_have_prepared_are_made_ahead(name, tmp_path, monkeypatch):
    sources, expected = LEADING[name]
    for module, source in sources.items():
        (tmp_path / module).parent.mkdir(exist_ok=True)
        (tmp_path / f"{module}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("model", "helper", "pkg", "colorsys"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert leading_imports(str(tmp_path / "model.py"), lambda path: Path(path).read_bytes()) == expected
