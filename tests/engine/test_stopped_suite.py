"""A suite that a signal ends keeps the run of the models that it finished."""

import signal
import sys

import pytest

from tests.engine.project import BAD, GOOD, net
from tests.gates import wait_for
from tests.workspace import QUICK

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGTERM, 1), (signal.SIGHUP, 2), (signal.SIGKILL, 1)])
def test_the_finished_models_are_saved(shared, number, jobs):
    waiting = shared.path / f"waiting-{number}"
    shared.add("fails", net(BAD) + f"# {number}")
    shared.add(
        "waits", net(GOOD, "import time", load=f"open({str(waiting)!r}, 'w').close()\ntime.sleep(120)")
    )
    before = shared.ttchop("runs", "--json").json()["total"]
    flags = (*QUICK, "--front-end=torch-xla", f"--jobs={jobs}", f"--tag=t{number}", f"--junit={number}.xml")
    with shared.started(sys.executable, "-m", "ttchop", "build", *flags) as process:
        next(line for line in process.stderr if "FAILED" in line)
        wait_for(waiting.exists)
        process.send_signal(number)
        process.communicate()
    runs = shared.ttchop("runs", "--json").json()
    assert (runs["total"] - before, runs["runs"][0]["failures"], runs["runs"][0]["untested"]) == (1, 1, 1)
    if number != signal.SIGKILL:
        assert (process.returncode, runs["runs"][0]["tags"]) == (130, [f"t{number}"])
        assert "interrupted" in (shared.path / f"{number}.xml").read_text()
