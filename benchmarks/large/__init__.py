"""Models of real size, without weights: depth fit against compile, each from an empty store."""

import itertools
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.subject import TTCHOP, BenchmarkError, Timed, timed
from benchmarks.table import Samples

TARGETS = {"`fit` ÷ `compile`": 1.3, "Peak memory, GB": 3}
_HERE = Path(__file__).parent
_WEIGHTS = {"bfloat16": [], "bfp8": ["--option=experimental_weight_dtype=bfp_bf8"]}


def _language_model(name: str, dtypes: tuple[str, ...], levels: tuple[int, ...]) -> dict[str, list[str]]:
    return {
        f"{phase}, {dtype}, level {level}": [
            f"hf:{_HERE / name}",
            "--no-weights",
            f"--phase={phase}",
            f"--option=optimization_level={level}",
            *_WEIGHTS[dtype],
        ]
        for phase, dtype, level in itertools.product(("prefill", "decode"), dtypes, levels)
    }


# For each model, the arguments of each of its builds.
CASES = {
    "llama-8b": _language_model("llama-8b", ("bfloat16", "bfp8"), (0, 1)),
    "qwen3-8b": _language_model("qwen3-8b", ("bfloat16", "bfp8"), (0, 1)),
    "gpt-oss-20b": _language_model("gpt-oss-20b", ("bfloat16", "bfp8"), (0,)),
    "flux": {f"{dtype}, level 0": [str(_HERE / "flux.py"), *flags] for dtype, flags in _WEIGHTS.items()},
}


def verdict_of(build: Timed) -> str:
    """Returns the kinds of a build's failures, or else `fits`. Raises BenchmarkError for any other pass."""
    kinds = sorted({one["kind"] for one in build.result["findings"] if one["fails"]})
    if not kinds and build.result["evidence"] != "fits":
        raise BenchmarkError(f"it passed with the evidence {build.result['evidence']}")
    return ", ".join(kinds) or "fits"


def measure(work: Path, arguments: list[str], rounds: int) -> tuple[str, Samples]:
    """Returns the verdict at depth fit, and the figures. Raises BenchmarkError if it is undecided."""

    def cold(depth: str) -> Timed:
        for name in ("store", "out"):
            shutil.rmtree(work / name, ignore_errors=True)
        flags = ["--target=mock", f"--depth={depth}", "--dir=out", "--cache-dir=store", "--json"]
        return timed([*TTCHOP, "build", *arguments, *flags], work, memory=True, codes=(0, 1))

    found: Samples = defaultdict(list)
    for _ in range(rounds):
        compiling, fitting = cold("compile"), cold("fit")
        found["`compile`, s"].append(compiling.seconds)
        found["`fit`, s"].append(fitting.seconds)
        found["`fit` ÷ `compile`"].append(fitting.seconds / compiling.seconds)
        found["Peak memory, GB"].append(fitting.peak_bytes / 1e9)
    verdict = verdict_of(fitting)
    print(f"{' '.join(arguments)}: {verdict}, {fitting.seconds:.1f} s", file=sys.stderr)
    return verdict, found
