"""After any sequence of edits, a warm build says exactly what a cold one does."""

import pytest

from tests.engine.random_edits import PLACES, edits

pytestmark = pytest.mark.slow


def test_warm_equals_cold(project):
    seen = set()
    for before, after, warm, cold in edits(project, seed=20, models=len(PLACES), steps=2):
        assert warm == cold, (before, after)
        seen |= {finding["kind"] for finding in warm["findings"]}
    assert seen == {"unsupported", "cpu_fallback", "trace_error"}
