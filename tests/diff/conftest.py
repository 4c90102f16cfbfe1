from tests.engine.conftest import script_of, tree
from tests.runs.conftest import store

__all__ = ["script_of", "store", "tree"]
