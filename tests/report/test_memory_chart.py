"""The page's section on memory, for saved runs whose TTNN this release may not be able to read."""

import pytest
from msgspec.structs import replace

from tests.ir.test_memory import GOOD
from tests.report.records import failing, model
from ttchop.records.memory import Memory
from ttchop.report.html.memory_chart import memory_chart
from ttchop.report.view import Blobs, View

MEMORY = Memory(
    dram_bytes=9000, usable_bytes=8000, weights_bytes=0, peak_bytes=1, bfloat16_bytes=1, op_bytes=1
)


@pytest.mark.parametrize(
    ("ttnn", "bars", "top"), [(GOOD, 1, 8000), (GOOD.replace("bfp_bf8", "mxfp4"), 0, 1), ("", 0, 1)]
)
def test_the_totals_are_shown_whatever_the_ttnn_holds(ttnn, bars, top):
    analysis = failing()
    tests = {
        key: replace(test, verdict=replace(test.verdict, memory=MEMORY, ttnn="ttnn"))
        for key, test in analysis.tests.items()
    }
    analysis = replace(analysis, tests=tests)
    chart = memory_chart(View(model(analysis), analysis, Blobs(lambda name: ttnn.encode())))
    assert (len(chart.bars), chart.top, "a peak of 1 B" in chart.summary) == (bars, top, True)
