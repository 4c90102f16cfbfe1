from tests.runs.conftest import store

__all__ = ["store"]
