import pytest


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The folder of an empty store, which commands use by default, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTCHOP_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.delenv("TTCHOP_REMOTE_CACHE", raising=False)
    return tmp_path / "store"
