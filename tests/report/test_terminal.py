"""The text that ends a build."""

import pytest
from msgspec.structs import replace

from tests.report.records import passing, run_of
from ttchop.records.options import Options
from ttchop.report import labels, terminal

DESCRIBED = Options(system_desc="/chips/p150.ttsys", depth="compile")
NO_CARD = "system descriptor, no card"


@pytest.mark.parametrize(
    ("options", "target", "arch", "judge", "mesh"),
    [
        (
            Options(),
            "mock",
            "blackhole",
            "Blackhole mock card, which computes no numbers; no card was found",
            "mock, 1 chip",
        ),
        (DESCRIBED, "mock", "unknown", "a system descriptor, on which nothing runs", NO_CARD),
        (DESCRIBED, "mock", "blackhole", "Blackhole system descriptor, on which nothing runs", NO_CARD),
        (
            replace(DESCRIBED, harness="/tt-xla", depth="run"),
            "device",
            "blackhole",
            "Blackhole device",
            "1 chip",
        ),
    ],
)
def test_a_report_names_what_judged(options, target, arch, judge, mesh):
    analysis = passing(options=options, toolchain=replace(passing().toolchain, target=target, arch=arch))
    assert f"(community build), {judge}\n" in terminal.render(run_of(analysis), None, False)
    assert labels.mesh(analysis) == mesh
