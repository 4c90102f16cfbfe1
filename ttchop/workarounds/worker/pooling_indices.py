"""Max pooling with indices, as a comparison of one strided slice for each place in the window."""

import itertools
import math
from typing import Any

import torch


def rewrite(
    op: Any,
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    axes = 3 if "3d" in op._opname else 2
    sizes = x.shape[-axes:]
    given = (kernel_size, stride or kernel_size, padding, dilation)
    counts, slices = [], []
    pads: list[int] = []
    for size, window, step, pad, gap in zip(
        sizes, *(list(one) * (axes // len(one)) for one in given), strict=True
    ):
        span = gap * (window - 1) + 1
        count = (size + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
        count -= (count - 1) * step >= size + pad  # no window starts in the padding at the end
        reach = (count - 1) * step + 1
        counts.append(count)
        pads = [pad, max(0, reach + span - 1 - size - pad), *pads]
        slices.append([slice(start, start + reach, step) for start in range(0, span, gap)])
    padded = torch.nn.functional.pad(x, pads, value=-math.inf)
    places = torch.nn.functional.pad(
        torch.arange(math.prod(sizes), device=x.device).reshape(sizes), pads, value=-1
    )
    best = x.new_full((*x.shape[:-axes], *counts), -math.inf)
    indices = torch.full(best.shape, -1, device=x.device)
    for part in itertools.product(*slices):
        value = padded[(..., *part)]
        better = (value > best) | (value != value) | (indices < 0)
        best, indices = torch.where(better, value, best), torch.where(better, places[part], indices)
    return best, indices
