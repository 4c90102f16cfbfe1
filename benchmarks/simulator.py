"""Time the simulator on the examples, and measure their errors. It needs `ttchop setup sim`.

    python benchmarks/simulator.py [MODEL.py[:DTYPE]]...

Each model gets an empty store and no kernels. It is built, built again with no change, and then built once
more with only its kernels kept. The result is a Markdown table.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.codec import decode_run
from ttchop.targets.sim.cost import estimate
from ttchop_cache import Store

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = [f"{EXAMPLES / name}.py:bfloat16" for name in ("resnet18", "bert", "llama")]


def build(model, folder, *flags):
    """Returns the seconds and the JSON of one build."""
    path, _, dtype = model.partition(":")
    command = [sys.executable, "-m", "ttchop", "build", path, "--target=sim", f"--dir={folder}/out", "--json"]
    environ = os.environ | {"TTCHOP_CACHE_DIR": f"{folder}/store", "TTCHOP_KERNEL_DIR": ""}
    started = time.perf_counter()
    done = subprocess.run(
        [*command, *flags, *([f"--dtype={dtype}"] if dtype else [])], env=environ, capture_output=True
    )
    if done.returncode > 1:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - started, json.loads(done.stdout)


def measure(model):
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store") as store:
        cold, _ = build(model, folder)
        unchanged, again = build(model, folder)
        with_kernels, _ = build(model, folder, "--no-cache")
        run = decode_run(Path(folder, "out/run.json").read_bytes(), "run.json")
        tests = run.models[0].analysis.tests.values()
        graph = next(test.verdict for test in tests if test.program.op == WHOLE_GRAPH)
        estimated = estimate(store.get_blob(graph.ttnn).decode())
    ops = [test.verdict for test in tests if test.program.op != WHOLE_GRAPH]
    matched = [one.numbers for one in ops if one.evidence == "matched"]
    return {
        "Unique ops that match": f"{len(matched)} of {len(ops)}",
        "Their largest error": f"{max(one.max_error or 0 for one in matched):.2g}",
        "Their least PCC": f"{min(one.pcc or 1 for one in matched):.5f}",
        "The whole graph against PyTorch": graph.kind or graph.evidence,
        "Its largest error": f"{graph.numbers.max_error:.2g}",
        "Its PCC": f"{graph.numbers.pcc:.5f}",
        "Its simulation (estimate), s": f"{graph.seconds['run']:.0f} ({estimated:.0f})",
        "First build, s": f"{cold:.0f}",
        "The same with its kernels built, s": f"{with_kernels:.0f}",
        "No change, s (programs tested)": f"{unchanged:.2f} ({again['work']['ops_tested']})",
    }


def main():
    models = sys.argv[1:] or MODELS
    columns = [measure(model) for model in models]
    print("| |", " | ".join(map(os.path.basename, models)), "|")
    print("|---" * (len(models) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(column[row] for column in columns), "|")


if __name__ == "__main__":
    main()
