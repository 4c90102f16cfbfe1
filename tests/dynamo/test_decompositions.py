"""Each decomposition and rewrite gives PyTorch's numbers through the real command."""

import shutil

import pytest

from tests.dynamo import calls


@pytest.mark.slow
def test_all_match_pytorch_on_the_cpu_target_with_nothing_left_to_the_host(shared):
    shutil.copy(calls.__file__, shared.path / "model.py")
    result = shared.build("model.py", "--target=cpu", flags=(), code=0)
    assert (result["evidence"], result["findings"], result["untested"]) == ("export_matched", [], [])
    assert {one["module"] for one in result["graph_breaks"]} <= {
        "full_model",
        *(f"eager_{draw.__name__}" for draw in calls.OUTSIDE_GRAPHS),
    }
