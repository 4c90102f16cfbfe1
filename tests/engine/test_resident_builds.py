"""Builds with resident workers, through the command. tests/workers has the rules of residents themselves."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.engine.project import BAD, GOOD, Project, failures, install, net, work
from tests.gates import wait_for
from tests.targets.programs import ADD
from tests.workers.test_fork_server import running
from tests.workspace import QUICK

pytestmark = pytest.mark.slow

FAILED = [("unsupported", "block.suspect")]
# Each import of one of these libraries is logged under its name.
LOGS = "import os\nwith open(os.environ['TTCHOP_TEST_IMPORTS'], 'a') as log:\n    log.write(__name__ + ' ')\n"
PATCH = f"class Mine(nn.Module):\n    def forward(self, x):\n        return {BAD}\nnn.Tanh = Mine\n"
LIBRARIES = {
    "layers": f"{LOGS}from torch import nn\nACTIVATION = nn.Tanh",
    "patcher": f"{LOGS}from torch import nn\n{PATCH}",
    "by_folder": f"{LOGS}ON = os.path.exists('on')",
    "upgraded": f"{LOGS}ON = 0",
    "linked": f"{LOGS}ON = 0 or open(os.path.join(os.environ['PYTHONUSERBASE'], 'setting')).read() == 'on'",
    "with_a_thread": f"{LOGS}import concurrent.futures as f\nPOOL = f.ThreadPoolExecutor()\nPOOL.submit(int)",
    "computes": f"{LOGS}import torch\nTABLE = torch.ones(2**20).sin()",
}
WAITS = """
import time
open("loading", "w").write(str(os.getpid()))
while os.path.exists("hold"): time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The variables of a user who has these libraries, and residents of their own."""
    project = Project(tmp_path_factory.mktemp("machine"))
    project.site = install(project, **LIBRARIES)
    project.env["TTCHOP_SERVER_DIR"] = str(project.path)
    project.env["TTCHOP_TEST_IMPORTS"] = str(project.path / "imports")
    yield project
    project.ttchop("server", "stop")


@pytest.fixture
def project(project, machine):
    project.env = machine.env | {"TTCHOP_CACHE_DIR": project.env["TTCHOP_CACHE_DIR"]}
    (machine.path / "imports").write_text("")
    project.imports = lambda: (machine.path / "imports").read_text().split()
    return project


def residents(project):
    return {one["pid"]: one for one in project.ttchop("server", "status", "--json").json()["servers"]}


def started(project, *arguments):
    return project.started(sys.executable, "-m", "ttchop", "build", *arguments, *QUICK, "--json")


def test_they_are_on_at_a_terminal_alone_and_a_build_with_no_change_starts_none(project):
    def at_terminal():
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "ttchop", "build", "--ir=add.mlir", *QUICK]
        subprocess.run(command, cwd=project.path, env=project.env, stdout=theirs, check=True)
        os.close(theirs)
        os.close(ours)

    for name in ("TTCHOP_SERVER", "CI"):
        project.env.pop(name, None)
    project.ttchop("server", "stop")
    project.write("add.mlir", ADD)
    project.build("--ir=add.mlir", code=0)
    at_terminal()
    assert project.ttchop("server", "status").out == "No resident worker is running.\n"

    project.write("add.mlir", ADD.replace("add", "multiply"))
    at_terminal()
    pids = list(residents(project))
    assert "the reader of IR files" in project.ttchop("server", "status").out
    assert project.ttchop("server", "stop").out == "Stopped 2 resident workers.\n"
    assert len(pids) == 2 and not running(pids)


def test_an_edit_imports_nothing_again_and_its_module_comes_first(project):
    def model(body):
        return net(body, "from layers import ACTIVATION", "self.act = ACTIVATION()")

    project.write("model.py", model(GOOD))
    project.build("model.py", code=0)
    before = residents(project)
    project.write("model.py", model(BAD))
    done = project.ttchop("build", "model.py", *QUICK, "--json", code=1)
    assert (project.imports(), residents(project).keys()) == (["layers"], before.keys())
    assert done.err.index("edited block.suspect, alone: failed (unsupported)\n") < done.err.index(
        "exporting and"
    )
    cold = project.build("model.py", "--no-cache")
    assert [done.json()[name] for name in ("modules", "findings")] == [cold["modules"], cold["findings"]]
    assert work(done.json()) == (True, 5, 5)


def test_a_patch_above_a_librarys_import_reaches_it(project):
    def build(top, code):
        project.write(
            "model.py", net("self.act(x)", f"{top}from layers import ACTIVATION", "self.act = ACTIVATION()")
        )
        return project.build("model.py", code=code)

    build("", code=0)
    for comment in ("", "# again\n"):
        assert failures(build(PATCH + comment, code=1)) == [("unsupported", "block.suspect.act")]


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("from torch.nn import Tanh\nimport patcher", "Tanh()(x)"),
        ("import with_a_thread", "x.abs() if x.is_xla or with_a_thread.POOL.submit(bool, 1).result() else x"),
        ("import computes", "(torch.ones(2**20).sin(), x.abs())[1]"),
    ],
    ids=["replaces an earlier import", "starts a thread", "uses torch's threads"],
)
def test_a_library_that_cannot_be_imported_ahead_is_tried_once(project, top, body):
    for comment in ("", "# edited\n"):
        project.write("model.py", comment + net(body, top))
        assert project.build("model.py", "--root-only", code=0)["passed"]
    alone = "computes" in top and len(os.sched_getaffinity(0)) == 1
    assert len(project.imports()) == (1 if alone else 3)


def test_another_working_folder_and_an_upgrade_import_the_libraries_again(project, machine):
    project.write(
        "model.py", net(f"{BAD} if by_folder.ON or upgraded.ON else {GOOD}", "import by_folder, upgraded")
    )
    project.build("model.py", code=0)
    elsewhere = Project(project.write("other/x", "").parent)
    elsewhere.env = project.env
    elsewhere.write("on", "")
    assert failures(elsewhere.build(project.path / "model.py")) == FAILED
    project.build("model.py", code=0)
    project.write(f"{machine.site}/upgraded.py", f"{LOGS}ON = 11")
    assert failures(project.build("model.py")) == FAILED
    assert project.imports() == ["by_folder", "upgraded"] * 3


def test_a_new_hard_link_has_no_effect_and_an_edit_that_keeps_size_and_time_is_seen(project, machine):
    library = Path(machine.site, "linked.py")
    setting = project.write(f"{machine.env['PYTHONUSERBASE']}/setting", "off")
    source = net(f"{BAD} if linked.ON else {GOOD}", "import linked")
    project.write("model.py", source)
    project.build("model.py", code=0)
    for file in (library, setting):
        os.link(file, project.path / file.name.replace("linked", "other"))
    assert work(project.build("model.py", code=0)) == (False, 0, 0)
    project.write("model.py", f"{source}# edited\n")
    assert project.build("model.py", code=0)["notes"] == [] and project.imports() == ["linked"]

    before = library.stat()
    library.write_text(library.read_text().replace("ON = 0", "ON = 1"))
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree(library.with_name("__pycache__"), ignore_errors=True)  # Python itself would be fooled
    assert failures(project.build("model.py")) == FAILED


def test_without_seccomp_nothing_that_rests_on_unseen_reads_is_reused(project):
    project.env |= {"TTCHOP_SECCOMP": "0"}
    # Only the export reads the file, and through a child process.
    is_on = "x.is_xla and os.system('grep -q on setting') == 0"
    project.write("model.py", net(f"{BAD} if {is_on} else {GOOD}"))
    project.write("setting", "off")
    flags = ("model.py", "--front-end", "torch-xla", "--root-only")
    first = project.build(*flags, code=0)
    assert "TTCHOP_SECCOMP is off" in first["notes"][0]
    assert work(project.build(*flags, code=0)) == (True, 1, 0)
    project.write("setting", "on")
    assert [kind for kind, *_ in failures(project.build(*flags))] == ["unsupported"]


def test_two_builds_at_once_each_see_only_their_own_reads(project):
    for name, other in ("ab", "ba"):
        project.write(f"{name}.txt", "0")
        load = f"open('{name}.loading', 'w')\nwhile not os.path.exists('{other}.loading'): time.sleep(0.02)"
        project.write(f"{name}.py", net(GOOD, "import time", load=f"{load}\nos.system('cat {name}.txt')"))
    with started(project, "a.py", "--dir=a") as first, started(project, "b.py", "--dir=b") as second:
        assert [json.loads(one.communicate()[0])["passed"] for one in (first, second)] == [True, True]
    for name in "ab":
        read = project.analysis(name)["provenance"]["files"]
        assert [file for file in read if file.endswith(".txt")] == [f"{name}.txt"]


def test_ctrl_c_stops_the_work_and_leaves_them_fit_for_use(project):
    project.write("model.py", net(GOOD, WAITS))
    project.write("hold", "")
    with started(project, "model.py") as process:
        worker = int(wait_for(lambda: (file := project.path / "loading").exists() and file.read_text()))
        before = residents(project).keys()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not running([worker])
    (project.path / "hold").unlink()
    assert project.build("model.py", code=0)["passed"] and residents(project).keys() == before


def test_killing_them_in_the_middle_of_a_build_costs_no_result(project):
    project.write("model.py", net(BAD, WAITS))
    project.write("hold", "")
    with started(project, "model.py") as process:
        worker = int(wait_for(lambda: (file := project.path / "loading").exists() and file.read_text()))
        for pid in residents(project):
            psutil.Process(pid).kill()
        wait_for(lambda: not running([worker]))
        (project.path / "hold").unlink()
        assert failures(json.loads(process.communicate()[0])) == FAILED
