"""A reshape that merges axes, made one merge at a time with the two widest other axes last.

The device pads the last two axes of a tensor to 32 each, so a thin one there multiplies its size.
"""

import math
from typing import Any

LEAST_ELEMENTS = 0


def rewrite(op: Any, x: Any, shape: list[int]) -> Any:
    if x.numel() < max(LEAST_ELEMENTS, 1) or min(x.shape[-2:], default=32) >= 32:
        return NotImplemented
    shape = [x.numel() // -math.prod(shape) if size == -1 else size for size in shape]
    sizes = {axis: size for axis, size in enumerate(x.shape) if size > 1}
    groups, left = [], list(sizes)  # the axes that make up each new one
    for size in (size for size in shape if size > 1):
        groups.append([left.pop(0)])
        while math.prod(sizes[axis] for axis in groups[-1]) < size:
            groups[-1].append(left.pop(0))
        if math.prod(sizes[axis] for axis in groups[-1]) != size:
            return NotImplemented  # it splits an axis
    if len(groups) in (1, len(sizes)):
        return NotImplemented
    order = list(range(x.dim()))
    for group in (group for group in reversed(groups) if len(group) > 1):
        ones = [axis for axis in order if axis not in sizes]
        others = sorted((axis for axis in sizes if axis not in group), key=sizes.__getitem__)
        x = x.permute([order.index(axis) for axis in (*ones, *group, *others)])
        sizes[group[0]] = math.prod([sizes.pop(axis) for axis in group])
        order = [group[0], *others]
        x = x.flatten(0, len(ones) + len(group) - 1)
    x = x.permute([order.index(group[0]) for group in groups])
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        x = x.unsqueeze(axis)
    return x.contiguous()
