import os
import signal
import sys

import pytest

from tests.engine.project import Project
from ttchop.config.residents import residents_folder
from ttchop.workers.registry import Registry

# In CI every other skip fails, as it means that the machine was not set up and a test has silently stopped
# running. Each key is a skip's exact reason, and its value says why a proper CI machine may give it.
SKIPS_ALLOWED_IN_CI = {
    "needs a machine without a card": "CI may run on a machine that has one",
    "needs TTCHOP_TEST_SIMULATOR": "the simulator is in no package registry",
    "this machine lets no process mount a disk of its own": "a container may lack the right to mount a tmpfs",
}


def _fail_a_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in SKIPS_ALLOWED_IN_CI:
            report.outcome = "failed"
            report.longrepr = f"CI must not skip this: {reason}\nSee SKIPS_ALLOWED_IN_CI in conftest.py."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory, pytestconfig):
    """No test touches the user's store. Compiled kernels take minutes, so they last from run to run.

    Builds use residents, which every test that leaves the variables alone shares.
    """
    with pytest.MonkeyPatch.context() as patch:
        kernels = os.environ.get("TTCHOP_KERNEL_DIR") or pytestconfig.rootpath / ".pytest_cache" / "kernels"
        for name in [
            name for name in os.environ if name.startswith(("TTCHOP_", "PYTEST_ADDOPTS", "PYTEST_XDIST"))
        ]:
            patch.delenv(name)
        patch.setenv("TTCHOP_CACHE_DIR", str(tmp_path_factory.mktemp("default") / "store"))
        patch.setenv("TTCHOP_KERNEL_DIR", str(kernels))
        patch.setenv("TTCHOP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("TTCHOP_SERVER", "1")
        patch.setenv("TTCHOP_SERVER_DIR", str(tmp_path_factory.mktemp("residents")))
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        yield
        Registry(residents_folder()).stop()


@pytest.fixture(scope="session", autouse=True)
def default_signals_in_children():
    """A background job and nohup ignore these. A child would inherit that, but it inherits no handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
