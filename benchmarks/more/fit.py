"""Depth fit against compile and run, each from an empty store and with no kernel ever built."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

from benchmarks.subject import TTCHOP, BenchmarkError, Subject, timed
from benchmarks.table import Samples
from ttchop.records.depths import Depth

ONE_OP = """func.func @main(%x: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %0 = stablehlo.negate %x : tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}
"""


def measure_fit(subject: Subject, rounds: int) -> Samples:
    """Returns the samples of each row. `run` takes minutes, so it is timed once, after the last round."""
    kernels = subject.folder / "kernels"
    environ = os.environ | {"TTCHOP_KERNEL_DIR": str(kernels)}
    found = defaultdict(list)

    def one_op() -> float:
        shutil.rmtree(subject.store, ignore_errors=True)
        flags = ["--target=mock", "--depth=fit", "--dir=one", "--cache-dir=store"]
        return timed([*TTCHOP, "build", "--ir=one.mlir", *flags], subject.folder, environ).seconds

    def cold(depth: Depth, evidence: str) -> float:
        _remove_kernels(kernels)
        done = subject.cold(depth, environ=environ)
        if (done.result["evidence"], done.result["findings"]) != (evidence, []):
            raise BenchmarkError(
                f"at depth {depth} the build gave {done.result['findings'] or done.result['evidence']}"
            )
        found[f"No kernel built: `{depth}`, s"].append(done.seconds)
        return done.seconds

    (subject.folder / "one.mlir").write_text(ONE_OP)
    found["Once for each plugin, s"].append(one_op() - one_op())
    for _ in range(rounds):
        fitting = cold("fit", "fits")
        found["`fit` ÷ `compile`"].append(fitting / cold("compile", "compiled"))
    found["`run` ÷ `fit`"].append(cold("run", "ran") / fitting)
    return found


def _remove_kernels(folder: Path) -> None:
    """Leaves only what is made once for each plugin: its unpacked runtime, the firmware and the samples."""
    for built in folder.glob("*/cache/*/kernels"):
        shutil.rmtree(built)
