"""Each decomposition and rewrite gives PyTorch's numbers when it is called directly."""

import pytest
import torch

from tests.dynamo import calls
from ttchop.frontends.dynamo.worker.decompositions import OWN, decomposition_table
from ttchop.frontends.dynamo.worker.resize import resize_linear
from ttchop.frontends.dynamo.worker.slices import clamp_key

aten = torch.ops.aten
SEEDS = range(60)


@pytest.mark.parametrize("draw", calls.DECOMPOSED)
def test_a_decomposition_matches_its_op(draw):
    for seed in SEEDS:
        op, *arguments = draw(calls.Dice(seed))
        torch.testing.assert_close(OWN[op](*arguments), op(*arguments), msg=f"{op}, seed {seed}")


def test_each_decomposition_is_drawn():
    drawn = {draw(calls.Dice(seed))[0] for draw in calls.DECOMPOSED for seed in SEEDS}
    assert OWN.keys() - drawn == {aten.masked_fill.Tensor}  # it needs a second device, and the build has one


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.matmul.default, (torch.ones(2, 3, 4), torch.ones(4, 5))),
        (aten.avg_pool2d.default, (torch.ones(1, 4, 4), [2, 2])),
        (aten.avg_pool2d.default, (torch.ones(1, 4, 4), [4, 4], [4, 4], [1, 1])),
        (aten.bitwise_and.Tensor, (torch.tensor(3), torch.tensor(True))),
        (aten.sum.dim_IntList, (torch.ones(2), [0])),
        (aten.masked_fill.Tensor, (torch.ones(2), torch.tensor(True), torch.tensor(1.0))),
    ],
)
def test_an_op_that_misses_the_condition_stays_whole(op, arguments):
    assert OWN[op](*arguments) is NotImplemented


def test_the_table_changes_pytorchs_core_one():
    table = decomposition_table()
    assert {aten.silu.default, aten.native_layer_norm.default, aten.addmm.default} <= table.keys()
    assert not {aten.sum.default, aten.dot.default, aten.detach.default, aten.gelu.default} & table.keys()


def test_a_linear_resize_takes_its_scale_from_the_sizes():
    x = torch.arange(5.0)[None, None]
    by_size, by_factor = (
        torch.nn.functional.interpolate(x, *given, mode="linear") for given in ((7,), (None, 1.5))
    )
    torch.testing.assert_close(resize_linear(x, [7], False), by_size)
    assert by_factor.shape == by_size.shape and not torch.allclose(by_factor, by_size)


def test_a_source_of_whole_rows_is_scattered_by_rows_whatever_the_mask():
    mask, source = torch.tensor([[True, False], [False, True]]), torch.tensor([1.0, 2.0])
    assert OWN[aten.masked_scatter.default](torch.zeros(2, 2), mask, source).tolist() == [[1, 2], [0, 0]]


def test_a_clamped_key_picks_the_same_values_and_stays_in_range():
    for seed in range(300):
        dice = calls.Dice(seed)
        x, key = dice.any(3), []
        for _ in range(dice.randint(1, 3)):
            key += [None] * dice.randint(0, 1)
            key.append(dice.choice([0, slice(*(dice.choice([None, dice.randint(-9, 9)]) for _ in "ab"))]))
        clamped = clamp_key(tuple(key), tuple(x.shape))
        assert torch.equal(x[clamped], x[tuple(key)])
        for part, size in zip([one for one in clamped if one is not None], x.shape, strict=False):
            assert part == 0 or min(part.start or 0, part.stop or 0) >= -size
