import pytest

from tests.engine.scripted import Script
from ttchop.frontends import toolchain
from ttchop_cache import Store


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    """Gives the Script of a recorded model. All of them share one store."""
    monkeypatch.setattr(toolchain, "package_parts", lambda *_: {})  # it would hash torch-xla's library
    with Store(tmp_path / "store") as store:
        yield lambda model: Script(store, tmp_path, model)


@pytest.fixture
def tree(script_of):
    return script_of("tree")
