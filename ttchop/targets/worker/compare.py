"""Compares arrays with their reference, within a tolerance."""

import re
from collections.abc import Sequence

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.records.depths import ComparisonLevel
from ttchop.records.job import Tolerance
from ttchop.records.verdict import Comparison

# The largest error allowed, as a share of the largest expected value, by level and bytes per number.
# Tenstorrent's cores multiply float32 with fewer bits than a CPU, so the device gets more room.
_BOUNDS: dict[ComparisonLevel, dict[int, float]] = {
    "export": {1: 0.25, 2: 0.05, 4: 1e-3, 8: 1e-6},
    "partition": {1: 0.25, 2: 0.1, 4: 2e-3, 8: 2e-6},  # the export's error, and sums in another order
    "device": {1: 0.25, 2: 0.1, 4: 0.05, 8: 0.05},
}
# Below this spread, as a share of the largest value, correlation measures rounding alone.
_FLAT = 0.02
_RANDOM = "it draws random numbers, so only shapes were compared"
_CONSTANT = "the result is nearly constant"


def compare(
    level: ComparisonLevel,
    expected: Sequence[Array | None],
    actual: Sequence[Array],
    tolerance: Tolerance,
    random: bool = False,
    coarsest: int = 8,
) -> Comparison:
    """Compares each result with its expected value, and returns the worst outcome.

    `coarsest` is the size in bytes of the smallest float on the way to the results.
    """
    pairs = [(want, got) for want, got in zip(expected, actual, strict=True) if want is not None]
    for want, got in pairs:
        if want.shape != got.shape:
            return Comparison(level, False, detail=f"the shape is {got.shape}, not {want.shape}")
    if random:
        return Comparison(level, True, weak=_RANDOM)
    each = [_one(level, want.ravel(), got.ravel(), tolerance, coarsest) for want, got in pairs]
    if failed := next((one for one in each if not one.passed), None):
        return failed
    return Comparison(
        level,
        True,
        pcc=min((one.pcc for one in each if one.pcc is not None), default=None),
        max_error=max((one.max_error for one in each if one.max_error is not None), default=None),
        weak=_CONSTANT if all(one.weak for one in each) else "",
    )


def coarsest_float(text: str) -> int:
    """Returns the size in bytes of a program's smallest float, which bounds how exact its results can be."""
    bits = re.findall(r"[x<]b?f(4|6|8|16|32|64)[E>]", text)
    return max(1, min(map(int, bits), default=64) // 8)


def error_bound(level: ComparisonLevel, want: Array, tolerance: Tolerance, coarsest: int) -> float:
    """Returns the largest error that passes in a result, as a share of its largest value."""
    if tolerance.max_error is not None:
        return tolerance.max_error
    return _BOUNDS[level][min(want.real.dtype.itemsize, coarsest)]


def _one(level: ComparisonLevel, want: Array, got: Array, tolerance: Tolerance, coarsest: int) -> Comparison:
    """Compares two flat arrays: integers exactly, and floats by correlation and by the largest error."""
    if want.dtype.kind in "biu":
        if detail := _differences(want, got, want != got):
            return Comparison(level, False, detail=detail)
        return Comparison(level, True, weak=_CONSTANT if (want == want[:1]).all() else "")
    if want.dtype.kind == "c":
        want, got = (np.concatenate([side.real, side.imag]) for side in (want, got))
    bound = error_bound(level, want, tolerance, coarsest)
    want, got = want.astype(np.float64), got.astype(np.float64)
    # A mask's stand-in for minus infinity would dwarf every real error, so it counts as infinite.
    want, got = (np.where(np.abs(side) > 1e30, np.copysign(np.inf, side), side) for side in (want, got))
    finite = np.isfinite(want) & np.isfinite(got)
    if detail := _differences(want, got, ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))):
        return Comparison(level, False, detail=f"NaN or Inf: {detail}")
    want, got = want[finite], got[finite]
    if not want.size:
        return Comparison(level, True, weak=_CONSTANT)
    scale = float(np.abs(want).max()) or 1.0
    error = float(np.abs(want - got).max()) / scale
    flat = float(np.ptp(want)) <= _FLAT * scale
    pcc = None if flat else float(np.corrcoef(want, got)[0, 1]) if np.ptp(got) else 0.0
    faults = [f"PCC is {pcc:.4f}, below {tolerance.pcc}"] if pcc is not None and pcc < tolerance.pcc else []
    if error > bound:
        faults.append(f"the largest error is {error:.3g} of the largest value, above {bound}")
    return Comparison(level, not faults, pcc, error, "; ".join(faults), _CONSTANT if flat else "")


def _differences(want: Array, got: Array, wrong: Array) -> str:
    """Describes the values that `wrong` marks, or returns "" if there are none."""
    if not wrong.any():
        return ""
    first = int(wrong.argmax())
    return f"{int(wrong.sum())} of {want.size} values differ; the first is {got[first]}, not {want[first]}"
