import pytest

from tests.report.records import failing, run_of, write


@pytest.fixture
def out(tmp_path):
    """The output folder of a model that fails."""
    return write(tmp_path / "out", run_of(failing()))
