import pytest

from tests.engine.project import Project


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("shared"))
