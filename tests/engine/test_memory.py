"""Models that do not fit the chip or the host, through the command."""

import json
import re
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.engine.project import failures, module
from tests.workspace import ONE_AT_A_TIME, QUICK, WITHOUT_RESIDENTS

pytestmark = pytest.mark.slow


def test_weights_that_outgrow_the_chip_fail_the_whole_model_on_meta(project):
    layers = "[nn.Linear(16384, 16384, bias=False, device='meta') for _ in range(40)]"
    project.write(
        "model.py", module("x: x", inputs="torch.randn(1, 16384)", load=f"return nn.Sequential(*{layers})")
    )
    done = project.ttchop("build", "model.py", *QUICK, "--json", code=1)
    (finding,), memory = done.json()["findings"], done.json()["memory"]
    assert (finding["kind"], finding["op"], finding["modules"]) == ("out_of_memory", "graph", ["full_model"])
    assert finding["message"] == (
        "the whole model is too large, with 40.00 GiB of weights: it needs 40.00 GiB of DRAM, and the chip"
        " has 31.87 GiB. In bfloat16 it would need 20.00 GiB."
    )
    assert (memory["dram_bytes"], memory["weights_bytes"]) == (34225520640, 40 * 1024**3)
    assert memory["peak_bytes"] - memory["weights_bytes"] == 16384 * 4 * (
        1 + 2 * 32
    )  # the input, and two in tiles
    assert (finding["advice"]["owner"], "--dtype bfloat16" in finding["advice"]["text"]) == ("model", True)
    line = "40.0 GiB of weights, 4.1 MiB of activations, a peak of 40.0 GiB; the chip has 31.9 GiB of DRAM"
    assert line in done.err and line in (project.path / "Sequential/summary.md").read_text()
    page = (project.path / "Sequential/analysis_report.html").read_text()
    assert page.count('<i class="bad" style="height') == 41
    assert re.search(r"16384x16384xf32</code>.*weight ×40.*\n.*1.0 GiB.*\n.*0.0%.*\n.*linear.py:\d+", page)
    assert re.search(r"1x16384xf32</code>.*\n.*2.0 MiB.*\n.*96.9%", page)
    assert project.build("model.py", "--dtype", "bfloat16", code=0)["memory"]["weights_bytes"] == 20 * 1024**3


@pytest.mark.full
def test_a_thin_last_axis_is_found_within_the_host_budget(project):
    project.env |= WITHOUT_RESIDENTS
    parts = "clip.reshape(1, 1, 2, 2, 128, 17, 240, 424)"
    shuffle = f"{parts}.permute(0, 4, 5, 1, 6, 2, 7, 3).reshape(1, 128, 17, 480, 848)"
    clip = "torch.empty(1, 512, 17, 240, 424, dtype=torch.bfloat16, device='meta')"
    project.write("model.py", module(f"clip: {shuffle}", inputs=clip))
    flags = ("--target", "mock", "--depth", "fit", *ONE_AT_A_TIME, "--json")
    with project.started(sys.executable, "-m", "ttchop", "build", "model.py", *flags) as process:
        largest = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                workers = psutil.Process(process.pid).children(recursive=True)
                largest = max([largest, *(worker.memory_info().rss for worker in workers)])
            time.sleep(0.05)
        result = json.loads(process.stdout.read())
    assert failures(result) == [("out_of_memory", "full_model")]
    assert "29947330560 B" in result["findings"][0]["message"]
    assert largest < 3.5 * 1024**3
