"""Becomes the package op_by_op_infra, with tt-mlir's messages. An op's name decides its fate."""

import os
import re
import time
from pathlib import Path

ERRORS = {
    "cholesky": "Last step successfully finished: GENERATED_STABLE_HLO.",
    "custom_call": "Last step successfully finished: GENERATED_STABLE_HLO.",
    "cosine": "Worker `ttir_to_ttnn_backend_pipeline_worker` crashed unexpectedly.",
    "ceil": "Last step successfully finished: GENERATED_FLATBUFFER.",
    "floor": "Last step successfully finished: GENERATED_FLATBUFFER.",
}


def extract(text):
    if "stablehlo.tanh" in text:
        raise ValueError("Unable to parse module assembly")
    return re.findall(r'= "?((?:stablehlo|ttir)\.\w+)', text)


def execute(ops, compile_only):
    assert Path(os.environ["SYSTEM_DESC_PATH"]).is_file()
    for op in ops:
        name = op.partition(".")[2]
        if name == "negate":
            print("ERROR: Failed to create module from op")
            continue
        if name == "sine":
            print(f"hanging in process {os.getpid()}", flush=True)
            time.sleep(600)
        if not compile_only and name not in ("cholesky", "cosine"):
            print("RuntimeTTNN |    DEBUG | Starting execution of program: main")
            print(f'RuntimeTTNN |    DEBUG | Executing operation: %1 = "ttnn.{name}"(%0)')
            if name in ERRORS:
                print(f"2026-01-01 00:00:00.000 | critical | Always | TT_FATAL: no {name} (assert.hpp:104)")
            else:
                print("RuntimeTTNN |    DEBUG | Finished execution of program: main")
        yield op, ERRORS.get(name)
