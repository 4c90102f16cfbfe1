import pytest

from tests.cluster.lab import Lab
from ttchop.config.store import open_store


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "store", remote="") as store:
        yield store


@pytest.fixture(scope="package")
def running_lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture
def lab(running_lab, monkeypatch):
    """Two nodes of one mock card each: `one`, the head, and `two`. A test may add nodes and kill any."""
    for name, value in running_lab.variables.items():
        monkeypatch.setenv(name, value)
    for name in ("one", "two"):
        if name not in running_lab.nodes:
            running_lab.start(name, cards=1)
    running_lab.wait_until_ray_agrees()
    yield running_lab
    for gate in running_lab.gates.values():
        gate.open()
    for name in reversed(list(running_lab.nodes)):
        if "one" not in running_lab.nodes or name not in ("one", "two"):
            running_lab.kill(name)
