"""Which result stands for a program that nearly fills the chip."""

from unittest.mock import Mock

import pytest

from ttchop.pools.retry import JobSlot
from ttchop.records.job import Result
from ttchop.records.memory import Memory
from ttchop.records.verdict import Verdict
from ttchop.targets.runner import CANARY

FULL = Memory(dram_bytes=100, usable_bytes=100, weights_bytes=0, peak_bytes=95, bfloat16_bytes=95, op_bytes=1)


@pytest.mark.parametrize(
    ("first", "second", "stands", "tries"),
    [(None, "out_of_memory", "out_of_memory", 2), ("mismatch", None, "mismatch", 1)],
)
def test_a_pass_is_tried_again_and_a_mismatch_stands(first, second, stands, tries):
    runner = Mock(jobs_in_worker=1)
    runner.attempt.side_effect = [
        Result(verdict=Verdict(stage="ran", kind=kind, memory=FULL)) for kind in (first, second)
    ]
    assert (JobSlot(runner, {}).test(CANARY).verdict.kind, runner.attempt.call_count) == (stands, tries)
