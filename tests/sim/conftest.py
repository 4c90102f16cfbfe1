import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sim.wheel_on_mock import WheelOnMock
from ttchop.config.residents import chosen_residence
from ttchop.config.store import open_store
from ttchop.pools.pool import open_pool
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.setup.runtime import install_runtime
from ttchop.targets.resolve import resolve
from ttchop.targets.ttnn_wheel import TTNN_VERSION, wheel_in

SIMULATOR = os.environ.get("TTCHOP_TEST_SIMULATOR")  # read now, as the tests run without such variables
needs_simulator = pytest.mark.skipif(not SIMULATOR, reason="needs TTCHOP_TEST_SIMULATOR")


@pytest.fixture(scope="session")
def wheel_home(pytestconfig, tmp_path_factory):
    """A home with the real wheel and no simulator. It lasts from run to run."""
    home = Path(pytestconfig.cache.mkdir("ttchop-home"))
    with (home.parent / "home.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if wheel_in(home).version != TTNN_VERSION:
            shutil.rmtree(wheel_in(home).folder, ignore_errors=True)
            install_runtime(wheel_in(home), tmp_path_factory.mktemp("scratch"), print)
    return home


@pytest.fixture(scope="module")
def mock_pool():
    with open_store(remote="") as store:
        target = resolve(Options(target="mock"), store)
        machine = Machine(residence=chosen_residence())
        with contextlib.closing(open_pool(target, machine, store, runs=True)) as pool:
            yield pool


@pytest.fixture(scope="module")
def wheel_on_mock(wheel_home, mock_pool, tmp_path_factory):
    with contextlib.closing(WheelOnMock(wheel_home, mock_pool, tmp_path_factory.mktemp("wheel"))) as made:
        yield made


@pytest.fixture(scope="session")
def simulator_home(pytestconfig):
    """A home that the real command has set up, with the simulator of a Blackhole."""
    home = Path(pytestconfig.cache.mkdir("ttchop-simulator"))
    command = [
        sys.executable,
        "-m",
        "ttchop",
        "setup",
        "sim",
        "--simulator",
        SIMULATOR,
        "--arch",
        "blackhole",
    ]
    subprocess.run(command, env=os.environ | {"TTCHOP_HOME": str(home)}, check=True)
    return home
