"""Each rewrite gives what PyTorch's own op gives, on seeded random calls."""

import math
import random

import pytest
import torch

from ttchop.records.workaround import Candidate
from ttchop.workarounds.methods import METHODS, summary_of
from ttchop.workarounds.source import source_of

aten = torch.ops.aten
CALLS = 40


def values(draw, shape, dtype=torch.float32, odd=False):
    """Few distinct values, so that ties are common. With `odd`, NaN and Inf are among them."""
    made = torch.randint(-3, 4, shape).to(dtype)
    if odd and dtype.is_floating_point:
        for special in (math.nan, math.inf, -math.inf):
            made[torch.rand(shape) < draw.choice([0, 0.1])] = special
    return made


def some_shape(draw, axes=None):
    return [draw.randint(1, 9) for _ in range(axes or draw.randint(1, 3))]


def along_an_axis(draw, dtypes, odd=False):
    shape = some_shape(draw)
    return values(draw, shape, draw.choice(dtypes), odd), draw.randrange(-len(shape), len(shape))


def long_sum(draw):
    shape, dim = some_shape(draw, 2), draw.choice([0, -1])
    shape[dim] = draw.randint(1025, 4000)
    return values(draw, shape, draw.choice([torch.float32, torch.int32, torch.bool])), dim


def pooling(draw, axes):
    window = [draw.randint(1, 3) for _ in range(draw.choice([1, axes]))]
    stride = draw.choice([[], [draw.randint(1, 3) for _ in range(axes)]])
    shape = some_shape(draw, draw.randint(1, 2)) + [draw.randint(6, 9) for _ in range(axes)]
    padding = [draw.randint(0, size // 2) for size in window]
    return values(draw, shape, odd=True), window, stride, padding, [draw.randint(1, 2)], draw.random() < 0.5


def merging(draw):
    groups = [[draw.randint(1, 4) for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(2, 4))]
    shape = [math.prod(group) for group in groups]
    shape[draw.randrange(len(shape))] = -1
    sizes = [size for group in groups for size in group]
    return torch.randn(sizes), shape


def grouped(draw):
    groups = draw.randint(1, 4)
    weights = values(draw, (groups, 16, 16), torch.bfloat16)
    if draw.random() < 0.3:
        return values(draw, (groups, 8, 16), torch.bfloat16), weights
    ends = [*sorted(draw.randint(0, 8) for _ in range(groups - 1)), 8]  # a group may be empty
    return values(draw, (8, 16), torch.bfloat16), weights, torch.tensor(ends, dtype=torch.int32)


def pair(draw):
    shape = some_shape(draw)
    return [values(draw, one, draw.choice([torch.float32, torch.int64]), True) for one in (shape, shape[-1:])]


def invertible(draw):
    """A shuffled diagonal is large, so that most of these need a pivot."""
    size = draw.randint(1, 8)
    return (4 * torch.eye(size)[torch.randperm(size)] + torch.rand(*draw.choice([(), (3,)]), size, size) / 2,)


def images(*rest):
    return lambda draw: (torch.randn(draw.randint(3, 7), 2, 6, 6), *rest)


NUMBERS = [torch.float32, torch.bfloat16, torch.int32, torch.bool]
# (method, op) -> the arguments of one call
MAKERS = {
    ("shifted_maxima", "cummax.default"): lambda draw: along_an_axis(draw, NUMBERS, odd=True),
    ("shifted_maxima", "cummin.default"): lambda draw: along_an_axis(draw, NUMBERS, odd=True),
    ("sum_in_blocks", "cumsum.default"): long_sum,
    ("shifted_scan", "cumsum.default"): lambda draw: along_an_axis(draw, NUMBERS, odd=True),
    ("shifted_scan", "cumprod.default"): lambda draw: along_an_axis(draw, NUMBERS),
    ("shifted_scan", "logcumsumexp.default"): lambda draw: along_an_axis(draw, NUMBERS[:1], odd=True),
    ("pooling_indices", "max_pool2d_with_indices.default"): lambda draw: pooling(draw, 2),
    ("pooling_indices", "max_pool3d_with_indices.default"): lambda draw: pooling(draw, 3),
    ("reshape_in_steps", "_unsafe_view.default"): merging,
    ("reshape_in_steps", "view.default"): merging,
    ("dense_grouped_matmul", "_grouped_mm.default"): grouped,
    ("select_past_nan", "fmax.default"): pair,
    ("select_past_nan", "fmin.default"): pair,
    ("gauss_jordan", "linalg_inv_ex.default"): invertible,
    ("in_chunks", "convolution.default"): images(torch.ones(3, 2, 3, 3), None, [1], [1], [1], False, [0], 1),
    ("in_chunks", "mm.default"): lambda draw: (torch.randn(draw.randint(3, 7), 4), torch.randn(4, 5)),
    ("in_chunks", "bmm.default"): lambda draw: (torch.randn(5, 2, 4), torch.randn(5, 4, 3)),
    ("in_chunks", "avg_pool2d.default"): images([2]),
    ("in_chunks", "max_pool2d_with_indices.default"): images([2]),
    ("in_chunks", "upsample_nearest2d.default"): images([9, 9]),
    ("in_chunks", "upsample_bilinear2d.default"): images([9, 9], False),
}


def loaded(candidate):
    names = {}
    exec(source_of(candidate), names)
    return names


def test_every_op_of_the_table_is_tested():
    assert set(MAKERS) == {(name, op) for name, method in METHODS.items() for op in method.ops}


@pytest.mark.parametrize(("method", "op"), MAKERS)
def test_a_rewrite_equals_its_op(method, op):
    names = loaded(Candidate(method, op, {"ROWS": 2} if method == "in_chunks" else {}))
    draw, taken = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(CALLS):
        arguments = MAKERS[method, op](draw)
        if (found := names["rewrite"](names["OP"], *arguments)) is not NotImplemented:
            taken += 1
            torch.testing.assert_close(found, tuple_if_many(names["OP"](*arguments)), equal_nan=True)
    assert taken > CALLS / 2


def tuple_if_many(result):
    return result if torch.is_tensor(result) else tuple(result)


def test_no_step_of_a_reshape_has_a_thin_last_axis_of_its_own():
    shapes = []

    class Shapes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            shapes.append((result := func(*args, **kwargs or {})).shape)
            return result

    names, x = loaded(Candidate("reshape_in_steps", "view.default")), torch.empty(64, 40, 2, 50, 2)
    with Shapes():
        assert names["rewrite"](names["OP"], x, [64, 80, 100]).shape == (64, 80, 100)
    assert min(size for shape in shapes for size in shape[-2:]) >= 40


@pytest.mark.parametrize(
    ("candidate", "arguments"),
    [
        (Candidate("reshape_in_steps", "view.default"), (torch.empty(6, 4), [4, 6])),
        (
            Candidate("reshape_in_steps", "view.default", {"LEAST_ELEMENTS": 99}),
            (torch.empty(2, 3, 4), [6, 4]),
        ),
        (Candidate("sum_in_blocks", "cumsum.default"), (torch.empty(1024), 0)),
        (Candidate("gauss_jordan", "linalg_inv_ex.default"), (torch.eye(17),)),
        (Candidate("other_dtype", "abs.default", {"GIVEN": "int8", "USED": "int32"}), (torch.empty(3),)),
    ],
)
def test_a_call_that_it_is_not_for_is_left_alone(candidate, arguments):
    names = loaded(candidate)
    assert names["rewrite"](names["OP"], *arguments) is NotImplemented


@pytest.mark.parametrize(
    "candidate",
    [
        Candidate("../../cli/app"),
        Candidate("decomposition", "abs.default; import os"),
        Candidate("decomposition", "__class__.__init__"),
        Candidate("other_dtype", "abs.default", {"USED": "x'\nimport os"}),
        Candidate("other_dtype", "abs.default", {"USED = 1\nimport os\nX": 1}),
    ],
)
def test_a_record_cannot_bring_code(candidate):
    assert source_of(candidate) is None
    assert summary_of(candidate)


def test_compile_options_stay_text():
    options = {"a'\n": '"\nimport os #\\'}
    (line,) = [
        one for one in source_of(Candidate("compile_options", settings=options)).split("\n") if "S =" in one
    ]
    names = {}
    exec(line, names)
    assert names["OPTIONS"] == options
