"""Becomes op_by_op_infra/workflow.py, with tt-mlir's messages. An op's name decides its fate.

As there, the compiler writes to the log and its errors are swallowed, and a run's output is never shown.
"""

import os
import re
import sys
import time
from pathlib import Path

MACHINE = Path(os.environ["STAND_IN_MACHINE"])
RUNNER = "Worker `_flatbuffer_worker.py`"
# The last step that was finished, and what the compiler prints.
NOT_COMPILED = {
    "cholesky": ("STABLE_HLO", "loc(unknown): error: failed to legalize operation 'stablehlo.cholesky'"),
    "custom_call": (
        "STABLE_HLO",
        "loc(unknown): error: failed to legalize operation 'stablehlo.custom_call'",
    ),
    "cosine": ("TTIR", ""),
}
NOT_RUN = {
    "ceil": "TT_FATAL @ unary.cpp:12: supported\ninfo:\nno ceil\nbacktrace:\n --- ttnn::ceil",
    "floor": "TT_FATAL @ unary.cpp:12: supported\ninfo:\nno floor\nbacktrace:\n --- ttnn::floor",
    "exponential": f"{RUNNER} crashed without writing results. Exit code: -11. Stderr: ",
    "cbrt": f"{RUNNER} crashed without writing results. Exit code: -9. Stderr: ",
    "log": f"{RUNNER} timed out after 60s. Stderr: ",
}
_SYSTEM_DESC_PATH = None


def note(event):
    with (MACHINE / "journal").open("a") as journal:
        journal.write(f"{event} {os.environ.get('TT_VISIBLE_DEVICES', 'all') or 'none'}\n")


def descriptor():
    """Reads one from a card, whatever SYSTEM_DESC_PATH says, unless it has done so before."""
    if _SYSTEM_DESC_PATH:
        return Path(_SYSTEM_DESC_PATH).read_text()
    if (MACHINE / "held-by-another").exists():
        raise RuntimeError("System descriptor generation timed out: Command timed out after 120 seconds")
    if os.environ.get("TT_VISIBLE_DEVICES") == "" or not list(MACHINE.glob("dev/tenstorrent/*")):
        raise RuntimeError("Could not obtain system descriptor from _ttmlir_runtime (subprocess exit 1): ")
    from sitecustomize import check_mesh

    check_mesh()
    note("query")
    return "the card"


def extract(text):
    if "stablehlo.tanh" in text:
        raise ValueError("Unable to parse module assembly")
    return re.findall(r'= "?((?:stablehlo|ttir)\.\w+)', text)


def execute(ops, compile_only):
    print(f"compiling for {descriptor()}")
    for op in ops:
        name = op.partition(".")[2]
        if name == "negate":
            print("ERROR: Failed to create module from op")
        elif name == "sine":
            print(f"hanging in process {os.getpid()}", flush=True)
            time.sleep(600)
        elif name in NOT_COMPILED:
            step, diagnostic = NOT_COMPILED[name]
            print(f"\n{diagnostic}", file=sys.stderr)
            yield op, f"Last step successfully finished: GENERATED_{step}."
        else:
            yield op, None if compile_only else NOT_RUN.get(name)
