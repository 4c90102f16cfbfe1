"""The test suite's own safeguards: a hang ends, and in CI no test is skipped in silence."""

import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import SKIPS_ALLOWED_IN_CI
from tests.engine.project import Project
from tests.gates import wait_for

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_pytest(tmp_path):
    """Runs one test file under this project's settings and conftest.py, and returns what pytest printed."""

    def run(source, code, ci=""):
        project = Project(tmp_path)
        project.env |= {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        project.write("conftest.py", (ROOT / "tests/conftest.py").read_text())
        project.write("test_it.py", f"import pytest\n{source}")
        settings = ("-c", ROOT / "pyproject.toml", "-p", "pytest_timeout", "-p", "no:cacheprovider")
        folders = (f"--confcutdir={project.path}", f"--basetemp={tmp_path / 'inner'}")
        return project.run(sys.executable, "-m", "pytest", *settings, *folders, "test_it.py", code=code).out

    return run


SKIPS = {
    "call": "def test_it(): pytest.skip({reason!r})",
    "fixture": "@pytest.fixture\ndef tool(): pytest.skip({reason!r})\ndef test_it(tool): pass",
    "skipif": "@pytest.mark.skipif(True, reason={reason!r})\ndef test_it(): pass",
    "importorskip": "def test_it(): pytest.importorskip('no_such_module', reason={reason!r})",
    "collection": "pytest.importorskip('no_such_module', reason={reason!r})",
}


@pytest.mark.parametrize("how", SKIPS)
def test_in_ci_a_skip_fails(run_pytest, how):
    code = pytest.ExitCode.INTERRUPTED if how == "collection" else pytest.ExitCode.TESTS_FAILED
    printed = run_pytest(SKIPS[how].format(reason="no browser"), code, ci="0")
    assert "CI must not skip this: no browser" in printed


def test_outside_ci_a_skip_is_a_skip(run_pytest):
    assert " 1 skipped in " in run_pytest(SKIPS["call"].format(reason="no browser"), 0)


def test_in_ci_a_listed_skip_and_an_expected_failure_stand(run_pytest):
    card, *_, tmpfs = SKIPS_ALLOWED_IN_CI
    tests = [
        SKIPS["skipif"].format(reason=card).replace("test_it", "test_card"),
        SKIPS["fixture"].format(reason=tmpfs),
        "@pytest.mark.xfail\ndef test_known(): assert False",
    ]
    assert " 2 skipped, 1 xfailed in " in run_pytest("\n".join(tests), 0, ci="true")


# The command's child hangs. The timer is then wound forward, as a short limit could strike before that.
HANG = """
import signal, threading
from pathlib import Path
from tests.gates import wait_for
from tests.workspace import Workspace, read_until

PIDS = Path("pids").absolute()
COMMAND = ("sh", "-c", f"sleep 600 & echo $$ $! > new && mv new {{PIDS}}; wait")

def wind_forward():
    wait_for(PIDS.exists)
    signal.setitimer(signal.ITIMER_REAL, 0.1)

def test_it(tmp_path):
    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
    threading.Thread(target=wind_forward).start()
    space = Workspace(tmp_path)
    {wait}
"""


@pytest.mark.parametrize(
    "wait",
    ["space.run(*COMMAND)", "with space.started(*COMMAND) as process: read_until(process.stdout, 'never')"],
    ids=["run", "read_until"],
)
def test_the_timeout_ends_a_hung_test_and_its_command(run_pytest, tmp_path, wait):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert "Failed: Timeout" in run_pytest(HANG.format(wait=wait), pytest.ExitCode.TESTS_FAILED)
    shell, child = map(int, (tmp_path / "work/pids").read_text().split())
    wait_for(lambda: ended(shell) and ended(child), seconds=60)
