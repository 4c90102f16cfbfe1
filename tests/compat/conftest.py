import pytest

from tests.workspace import Workspace


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("compat"))
