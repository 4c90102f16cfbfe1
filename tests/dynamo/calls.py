"""Seeded calls of each op that the backend decomposes or rewrites. This file is also a model."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map

aten, prims = torch.ops.aten, torch.ops.prims


class Dice(random.Random):
    """Draws shapes and tensors."""

    def shape(self, rank, least=1):
        return [self.randint(least, 6) for _ in range(rank)]

    def floats(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(self.getrandbits(32)))

    def mask(self, *shape):
        return self.floats(*shape) > 0

    def any(self, least_rank=1):
        return self.floats(*self.shape(self.randint(least_rank, 4)))

    def broadcastable(self, shape):
        return [self.choice([size, 1]) for size in shape[self.randint(0, len(shape)) :]]


def copy(dice):
    x = dice.any()
    source = dice.floats(*dice.broadcastable(x.shape)) * 9
    return aten.copy.default, x, source.to(dice.choice([torch.int32, torch.float32]))


def matmul(dice):
    batch, (m, k, n) = dice.shape(dice.randint(2, 3)), dice.shape(3)
    full, other = dice.floats(*batch, m, k), dice.choice([[*dice.broadcastable(batch), k, n], [k]])
    if dice.random() < 0.3:
        return aten.matmul.default, dice.floats(*other[:-2], m), full
    return aten.matmul.default, full, dice.floats(*other)


def nearest(dice):
    rank = dice.randint(1, 3)
    op, x = getattr(aten, f"upsample_nearest{rank}d"), dice.floats(*dice.shape(rank + 2))
    scales = [dice.choice([1.5, 2.0, 3.0]) for _ in range(rank)]
    return dice.choice([(op.default, x, dice.shape(rank)), (op.vec, x, None, scales)])


def linear(dice):
    rank = dice.randint(1, 3)
    op = getattr(aten, "upsample_" + ("linear1d", "bilinear2d", "trilinear3d")[rank - 1])
    x, corners = dice.floats(*dice.shape(rank + 2)), dice.random() < 0.5
    scales = [float(dice.randint(1, 3)) for _ in range(rank)]
    return dice.choice([(op.default, x, dice.shape(rank), corners), (op.vec, x, None, corners, scales)])


def adaptive_avg_pool2d(dice):
    return aten.adaptive_avg_pool2d.default, dice.floats(*dice.shape(4)), dice.shape(2)


def avg_pool2d(dice):
    x = dice.floats(*dice.shape(dice.randint(3, 4)))
    return aten.avg_pool2d.default, x, list(x.shape[-2:]), dice.choice([[], list(x.shape[-2:])])


def split_with_sizes(dice):
    sizes, shape = dice.shape(3), dice.shape(3)
    axis = dice.randint(-3, 2)
    shape[axis] = sum(sizes)
    return aten.split_with_sizes.default, dice.floats(*shape), sizes, axis


def squeeze(dice):
    shape = dice.shape(3)
    shape[axis := dice.randint(0, 2)] = 1
    return prims.squeeze.default, dice.floats(*shape), [axis]


def view_of(dice):
    return prims.view_of.default, dice.any()


def bitwise(dice):
    shape, op = dice.shape(3), dice.choice([aten.bitwise_and.Tensor, aten.bitwise_or.Tensor])
    return op, dice.mask(*shape), dice.mask(*dice.broadcastable(shape))


def sum_of_no_axes(dice):
    return aten.sum.dim_IntList, dice.any(), [], dice.random() < 0.5


def masked_scatter(dice):
    x = dice.floats(*dice.shape(dice.randint(1, 4), least=2))
    if x.dim() > 1 and dice.random() < 0.5:  # whole rows
        return aten.masked_scatter.default, x, dice.mask(*x.shape[:-1], 1).expand_as(x).clone(), -x
    return aten.masked_scatter.default, x, dice.mask(*dice.broadcastable(x.shape)), dice.floats(x.numel() + 1)


def nll_loss_backward(dice):
    batch, classes, reduction = dice.shape(dice.randint(0, 1)), dice.randint(2, 6), dice.randint(0, 2)
    target = (dice.floats(*batch).abs() * 9).long() % classes
    gradient, weight = dice.floats(*([] if reduction else batch)), dice.choice([None, dice.floats(classes)])
    ignored, total = dice.choice([-100, 1]), torch.tensor(3.0)
    x = dice.floats(*batch, classes)
    return aten.nll_loss_backward.default, gradient, x, target, weight, reduction, ignored, total


def histc(dice):
    return aten.histc.default, dice.any(), dice.randint(1, 9), *dice.choice([(0, 0), (-1, 1), (0, 2)])


DECOMPOSED = [
    *(copy, matmul, nearest, linear, adaptive_avg_pool2d, avg_pool2d, split_with_sizes, squeeze, view_of),
    *(bitwise, sum_of_no_axes, masked_scatter, nll_loss_backward, histc),
]


def interpolate(dice):
    mode = dice.choice(["nearest", "bilinear"])
    size, scale = dice.choice([(dice.shape(2), None), (dice.randint(1, 9), None), (None, 2.0)])
    image = dice.floats(*dice.shape(4))
    return lambda x: functional.interpolate(x, size, scale_factor=scale, mode=mode), image


def slice_past_start(dice):
    bound = -dice.randint(1, 12)
    return dice.choice([lambda x: x[:, bound:], lambda x: x[..., bound:]]), dice.any(2)


def cumsum_of_mask(dice):
    return torch.cumsum, dice.mask(*dice.shape(2)), dice.randint(-2, 1)


def masked_fill_from_host(dice):
    x = dice.any()
    return lambda x, mask: x.masked_fill(mask, torch.tensor(2.0)), x, dice.mask(*x.shape)


def attention_scores(dice):
    shape = dice.shape(4)
    return lambda q, k: q @ k.transpose(-1, -2), dice.floats(*shape), dice.floats(*shape)


def multiply(dice):
    x, dtype = dice.any(), dice.choice([torch.bfloat16, torch.float16])
    other = dice.floats(*dice.broadcastable(x.shape))
    return torch.mul, x.to(dtype), dice.choice([other.to(dtype), other > 0, 0.5, 3])


def topk(dice):
    parts = dice.choice([slice(2), slice(1), slice(1, 2)])
    axis, largest = dice.randint(-2, 1), dice.random() < 0.5
    return lambda x: tuple(x.topk(2, axis, largest))[parts], dice.floats(*dice.shape(2, least=2))


def unfold(dice):
    sizes = dice.randint(1, 2), dice.randint(1, 2), dice.randint(0, 1), dice.randint(1, 2)
    return functional.unfold, dice.floats(*dice.shape(4, least=3)), *sizes


def linear_of_rank_4(dice):
    x, width = dice.any(4), dice.randint(1, 6)
    return functional.linear, x, dice.floats(width, x.shape[-1]), dice.choice([None, dice.floats(width)])


REWRITTEN = [
    interpolate,
    slice_past_start,
    cumsum_of_mask,
    masked_fill_from_host,
    attention_scores,
    multiply,
    topk,
]
OUTSIDE_GRAPHS = [unfold, linear_of_rank_4, attention_scores]


class Calls(nn.Module):
    """Makes one kind of call with several seeds."""

    def __init__(self, draw, seeds=range(4)):
        super().__init__()
        self.calls = [draw(Dice(seed)) for seed in seeds]
        for number, call in enumerate(self.calls):
            self.calls[number] = [self.held(f"x{number}_{place}", one) for place, one in enumerate(call)]

    def held(self, name, value):
        """Returns (whether it is a buffer, its name or else the value)."""
        if torch.is_tensor(value):
            self.register_buffer(name, value)
        return (True, name) if torch.is_tensor(value) else (False, value)

    def forward(self):
        calls = [[getattr(self, one) if is_buffer else one for is_buffer, one in call] for call in self.calls]
        results = [function(*arguments) for function, *arguments in calls]
        return tree_map(torch.clone, results)  # a view of a buffer would be made outside the graph


class Uncompiled(Calls):
    forward = torch.compiler.disable(Calls.forward)


class All(nn.ModuleDict):
    def forward(self):
        return [module() for module in self.values()]


def load_model():
    drawn = [
        draw for draw in (*DECOMPOSED, *REWRITTEN) if draw not in (squeeze, view_of)
    ]  # no model calls these
    compiled = {f"of_{draw.__name__}": Calls(draw) for draw in drawn}
    return All(compiled | {f"eager_{draw.__name__}": Uncompiled(draw) for draw in OUTSIDE_GRAPHS})


def get_inputs():
    return ()
