"""The memory account, on TTNN that is written here. targets/test_fit.py holds it against the runtime."""

import random

import pytest

from ttchop.ir.memory import account_of
from ttchop.ir.ttnn import ops_in

CHIP = (
    "#system_desc = #ttcore.system_desc<[{num_dram_channels = 2, dram_channel_size = 1000000,"
    " noc_dram_address_align_bytes = 64, dram_unreserved_base = 1000}]>"
)
# name -> shape and dtype, and how it is stored
TYPES = {
    "tile": ("32x32xf32", "1x1x!ttcore.tile<32x32, f32>, #dram"),
    "same": ("1x32x32xf32", "1x1x!ttcore.tile<32x32, f32>, #dram"),
    "thin": ("64x2xbf16", "2x1x!ttcore.tile<32x32, bf16>, #dram"),
    "rows": ("64x2xbf16", "64x2xbf16, #dram"),
    "block": ("32x32x!ttcore.tile", "1x1x!ttcore.tile<32x32, bfp_bf8>, #dram"),
    "host": ("32x32xf32", "32x32xf32, #system_memory"),
    "l1": ("32x32xf32", "1x1x!ttcore.tile<32x32, f32>, #l1"),
}
TILE = 4096
WEIGHT = " {ttcore.argument_type = #ttcore.argument_type<parameter>}"


def tensor(name):
    return f"tensor<{TYPES[name][0]}, #{name}_layout>"


def op(result, name, *operands, gives=("tile",), attributes=""):
    types = ", ".join(map(tensor, gives))
    call = f'"ttnn.{name}"({", ".join(operands)}){attributes}'
    return f"{result} = {call} : ({tensor('tile')}) -> ({types}) loc(#loc)"


def free(value):
    return f'"ttnn.deallocate"({value}) <{{force = false}}> : ({tensor("tile")}) -> () loc(#loc)'


def function(name, arguments, *lines):
    header = ", ".join(f"%arg{n}: {one}" for n, one in enumerate(arguments))
    return "\n".join([f"  func.func @{name}({header}) {{", *(f"    {line}" for line in lines), "  }"])


def ttnn(*functions):
    layouts = [
        f"#{name}_layout = #ttnn.ttnn_layout<(d0, d1) -> (d0, d1), <1x1>, memref<{stored}>, <interleaved>>"
        for name, (_, stored) in TYPES.items()
    ]
    return "\n".join([CHIP, *layouts, "module {", *functions, "}"])


def account(*lines, arguments=None, before=()):
    return account_of(ttnn(*before, function("main", arguments or [tensor("tile")], *lines)))


def tiles(found):
    return [step.used / TILE for step in found.steps]


@pytest.mark.parametrize(
    ("name", "size", "halved"),
    [("tile", TILE, 2048), ("thin", 4096, 4096), ("rows", 4096, 4096), ("block", 1088, 1088), ("l1", 0, 0)],
)
def test_a_tensor_counts_with_its_padding(name, size, halved):
    memory = account(arguments=[tensor(name)]).memory
    assert (memory.peak_bytes, memory.bfloat16_bytes) == (size, halved)
    assert (memory.dram_bytes, memory.usable_bytes) == (2_000_000, 1_998_000)


def test_a_result_is_freed_and_an_argument_is_not():
    found = account(
        op("%0", "exp", "%arg0"), free("%arg0"), op("%1", "neg", "%0"), free("%0"), op("%2", "abs", "%1")
    )
    assert (tiles(found), found.memory.op_bytes) == ([2, 3, 3], 2 * TILE)


def test_each_of_several_results_has_its_own_life():
    two = ("tile", "tile")
    lines = [op("%0:2", "sort", "%arg0", gives=two), free("%0#1"), op("%a, %b", "topk", "%0#0", gives=two)]
    assert tiles(account(*lines, free("%a"), free("%b"), op("%1", "abs", "%0#0"))) == [3, 4, 3]


def test_a_view_shares_its_buffer_until_both_names_are_gone():
    lines = [op("%0", "exp", "%arg0"), op("%1", "reshape", "%0", gives=["same"]), free("%0")]
    assert tiles(account(*lines, op("%2", "neg", "%1"), free("%1"), op("%3", "abs", "%2"))) == [2, 2, 3, 3]


@pytest.mark.parametrize(("order", "used"), [("0, 1, 2", 1), ("0, 2, 1", 2)])
def test_a_permutation_that_moves_data_is_no_view(order, used):
    permute = op(
        "%0", "permute", "%arg0", gives=["same"], attributes=f" <{{permutation = array<i64: {order}>}}>"
    )
    assert tiles(account(permute, arguments=[tensor("same")])) == [used]


def test_what_is_computed_from_weights_once_stays_and_counts_as_weights():
    once = function(
        "once", [tensor("host")], op("%0", "to_device", "%arg0"), op("%1", "exp", "%0"), "return %1 :"
    )
    found = account(
        f"%0 = ttcore.load_cached(@once, [%arg0]) : ({tensor('host')}) -> {tensor('tile')} loc(#loc)",
        free("%0"),
        op("%1", "conv2d", "%arg1", "%arg2"),
        arguments=[tensor("host") + WEIGHT, tensor("tile") + WEIGHT, tensor("host") + WEIGHT],
        before=[once],
    )
    assert tiles(found) == [2, 3, 3]
    assert (found.memory.weights_bytes, found.memory.host_weights_bytes) == (2 * TILE, TILE)


def test_ops_within_a_region_are_named_and_not_counted():
    text = ttnn(
        function("main", [tensor("tile")], '%0 = "ttnn.while"(%arg0) ({', "  " + op("%1", "exp"), "})")
    )
    assert (account_of(text).memory.peak_bytes, ops_in(text)) == (TILE, {"while", "exp"})


def test_a_text_without_a_chip_or_a_main_has_no_account():
    assert account_of("") is account_of(ttnn()) is account_of(function("main", [])) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_peak_of_a_random_graph_is_its_most_live_values_and_damage_raises_nothing(seed):
    chance, lines, live, most = random.Random(seed), [], [], 0
    for number in range(40):
        if live and chance.random() < 0.4:
            lines.append(free(live.pop(chance.randrange(len(live)))))
        else:
            lines.append(op(f"%{number}", "add", chance.choice([*live, "%arg0"])))
            live.append(f"%{number}")
            most = max(most, len(live))
    assert account(*lines).memory.peak_bytes == (1 + most) * TILE
    text = ttnn(function("main", [tensor("tile")], *lines))
    start = chance.randrange(len(text))
    damaged = account_of(text[:start] + text[start + chance.randrange(200) :])
    assert damaged is None or damaged.memory.peak_bytes <= 41 * TILE
