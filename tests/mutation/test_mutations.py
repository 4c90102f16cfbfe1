"""After each of a few mutations, a warm and linked export has the text of one whole trace."""

import json
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arguments", ["4 1 swin", pytest.param("120 1", marks=pytest.mark.full)])
def test_warm_equals_cold_and_linked_equals_whole(project, arguments):
    project.env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(project.path)}
    done = project.run(sys.executable, "-m", "tests.mutation.compare", *arguments.split())
    totals = json.loads(done.out.splitlines()[-1].partition(": ")[2])
    assert (totals["mutations"], totals["differing"]) == (int(arguments.split()[0]), 0)
    assert totals["reusing"] and totals["linking"]
