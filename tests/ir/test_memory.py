"""The memory account, on TTNN that is written here. targets/test_fit.py holds it against the runtime."""

import random
from contextlib import suppress

import pytest

from ttchop.ir.memory import account_of, trace_region
from ttchop.ir.ttnn import UnreadableTtnnError, ops_in
from ttchop.records.memory import Held, Memory, together

CHIP = (
    "#system_desc = #ttcore.system_desc<[{num_dram_channels = 2, dram_channel_size = 1000000,"
    " noc_dram_address_align_bytes = 64, dram_unreserved_base = 1000}]>"
)
# name -> shape and dtype, and how it is stored
TYPES = {
    "tile": ("32x32xf32", "1x1x!ttcore.tile<32x32, f32>, #dram"),
    "same": ("1x32x32xf32", "1x1x!ttcore.tile<32x32, f32>, #dram"),
    "wide": ("32x128xf32", "1x4x!ttcore.tile<32x32, f32>, #dram"),
    "quantized": ("32x32x!quant.uniform<i32:f32, 2.0E-2:3>", "1x1x!ttcore.tile<32x32, si32>, #dram"),
    "thin": ("64x2xbf16", "2x1x!ttcore.tile<32x32, bf16>, #dram"),
    "rows": ("64x2xbf16", "64x2xbf16, #dram"),
    "block": ("32x32x!ttcore.tile<32x32, bfp_bf8>", "1x1x!ttcore.tile<32x32, bfp_bf8>, #dram"),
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
    return account_of(ttnn(*before, function("main", arguments or [tensor("tile")], *lines, "return")))


def tiles(found):
    return [step.used / TILE for step in found.steps]


@pytest.mark.parametrize(
    ("name", "size", "halved"),
    [
        ("tile", TILE, 2048),
        ("thin", 4096, 4096),
        ("rows", 4096, 4096),
        ("block", 1088, 1088),
        ("l1", 0, 0),
        ("quantized", TILE, TILE),
    ],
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


def cached(result, name, operands, gives):
    return f"{result} = ttcore.load_cached(@{name}, [{operands}]) : () -> {tensor(gives)} loc(#loc)"


def test_a_weight_in_block_floats_has_their_size():
    lines = [op("%0", "typecast", "%arg0", gives=["block"]), "return %0 :"]
    memory = account(
        cached("%0", "once", "%arg0", "block"),
        arguments=[tensor("host") + WEIGHT],
        before=[function("once", [tensor("host")], *lines)],
    ).memory
    assert (memory.weights_bytes, memory.host_weights_bytes, memory.peak_bytes) == (1088, 0, 1088)


def test_constants_copies_and_padding_are_in_the_peak_and_are_no_weights():
    full = function("full", [], op("%0", "full", gives=["thin"]), "return %0 :")
    repeated = function(
        "repeated", [tensor("tile")], op("%0", "repeat", "%arg0", gives=["wide"]), "return %0 :"
    )
    memory = account(
        cached("%0", "full", "", "thin"),
        cached("%1", "repeated", "%arg0", "wide"),
        arguments=[tensor("tile") + WEIGHT, tensor("thin") + WEIGHT],
        before=[full, repeated],
    ).memory
    assert (memory.weights_bytes, memory.peak_bytes) == (TILE + 256, 7 * TILE)
    assert memory.constants_bytes == memory.peak_bytes - memory.weights_bytes
    assert [held.dram_bytes for held in memory.arguments] == [5 * TILE, TILE]


BODY = [op("%1", "exp", "%arg0"), op("%2", "neg", "%1"), op("%3", "abs", "%2"), "return %3 :"]


@pytest.mark.parametrize(
    "lines",
    [
        [f"%0 = call @body(%arg0) : ({tensor('tile')}) -> {tensor('tile')}"],
        [op("%0", "loop", "%arg0", attributes=" <{body_program = @body, kernel = @kernel}>")],
        [
            '%0 = "ttnn.while"(%arg0) ({',
            f"^bb0(%in: {tensor('tile')}):",
            *(line.replace("%arg0", "%in") for line in BODY[:-1]),
            f"}}) : ({tensor('tile')}) -> {tensor('tile')}",
        ],
    ],
    ids=["call", "named function", "region"],
)
def test_what_an_op_calls_is_counted_and_then_freed(lines):
    others = [
        function("body", [tensor("tile")], *BODY),
        function("kernel", [], "%0 = emitc.x : i32", "return"),
    ]
    found = account(*lines, op("%9", "sqrt", "%0"), before=others)
    assert (found.memory.peak_bytes, tiles(found)[-1]) == (4 * TILE, 3)


def test_the_ops_of_regions_are_named():
    text = ttnn(function("main", [], '"ttnn.while"() ({', op("%1", "exp"), "}) : () -> ()"))
    assert ops_in(text) == {"while", "exp"}


def test_a_function_for_the_host_takes_no_dram():
    declared = f"  func.func private @hoisted({tensor('host')}) -> {tensor('host')}"
    defined = function("hoisted", ["tensor<32x32xf32>"], "return %arg0 : tensor<32x32xf32>")
    call = f"%0 = call @hoisted(%arg0) : ({tensor('host')}) -> {tensor('host')}"
    assert account(call, arguments=[tensor("host")], before=[declared, defined]).memory.peak_bytes == 0


@pytest.mark.parametrize(("size", "each"), [("0", 0), ("16384", 8192), (" 16385 bytes", 16384)])
def test_the_region_for_traces_is_not_usable(size, each):
    text = ttnn(function("main", [], "return"))
    reserved = trace_region({"TT_RUNTIME_TRACE_REGION_SIZE": size})
    assert account_of(text, reserved).memory.usable_bytes == 2 * (999_000 - each)


GOOD = ttnn(function("main", [tensor("tile")], op("%0", "exp", "%arg0", gives=["block"]), "return %0 :"))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (GOOD, "", "a system descriptor without num_dram_channels"),
        ("@main", "@other", "without a function main"),
        ("bfp_bf8>, #dram", "mxfp4>, #dram", r"the type .* on line 1\d, whose layout is .*mxfp4"),
        ("bfp_bf8>, #dram", "bfp_bf8>, #hbm", "#hbm"),
        ("#block_layout =", "#other =", r"the type .*#block_layout> on line 1\d"),
        ("%arg0: tensor<32x32", "%arg0: tensor<?x32", r"the type tensor<\?x32.* on line 1\d"),
        (f"%arg0: {tensor('tile')}", "%arg0: tensor<32x32xf32>", "the type tensor<32x32xf32> on"),
        (f"-> ({tensor('block')})", "-> !ttnn.buffer", "the type !ttnn.buffer"),
        ("%0 = ", "%0:2 = ", "the types of the results of ttnn.exp"),
        ("%0 = ", "%0 := ", r"the statement on line 1\d"),
        ('"(%arg0)', '"(%arg1)', "the operand %arg1"),
        ("return %0 :", "", "does not return"),
        ('"ttnn.exp"(', "call @missing(", "a call of no known function"),
        ('"ttnn.exp"(', "call @main(", "calls that nest deeper"),
    ],
)
def test_what_cannot_be_read_is_an_error_that_names_it(old, new, named):
    assert account_of(GOOD).memory.peak_bytes == TILE + 1088
    with pytest.raises(UnreadableTtnnError, match=named):
        account_of(GOOD.replace(old, new))


# The bytes of a tile, as tt-metal has them.
TILE_BYTES = {
    "f32": 4096,
    "si32": 4096,
    "bf16": 2048,
    "u16": 2048,
    "u8": 1024,
    "bfp_bf8": 1088,
    "bfp_bf4": 576,
}


def random_type(chance, aliases):
    """Returns a type in one of the forms that MLIR prints, and its DRAM."""
    dtype, rows, columns = chance.choice(list(TILE_BYTES)), chance.randint(1, 99), chance.randint(1, 99)
    tile, space = f"!ttcore.tile<32x32, {dtype}>", chance.choice(["dram", "dram", "l1", "system_memory"])
    if dtype.startswith("bfp") or chance.random() < 0.5:
        down, across = -(-rows // 32), -(-columns // 32)
        stored, size = f"{down}x{across}x{tile}", down * across * TILE_BYTES[dtype]
    else:
        stored, size = f"{rows}x{columns}x{dtype}", rows * -(-columns * TILE_BYTES[dtype] // 1024 // 64) * 64
    where = chance.choice([f"#{space}", f"#ttnn.buffer_type<{space}>"])
    rest = chance.choice(
        ["", ", <interleaved>", ", <width_sharded>, core_ranges = <[#ttnn.core_range<(0,0), (0,0)>]>"]
    )
    layout = f"#ttnn.ttnn_layout<(d0, d1) -> (d0, d1), <1x1>, memref<{stored}, {where}>{rest}>"
    if chance.random() < 0.7:
        aliases.append(f"#layout{len(aliases)} = {layout}")
        layout = f"#layout{len(aliases) - 1}"
    element = tile if dtype.startswith("bfp") else dtype
    return f"tensor<{rows}x{columns}x{element}, {layout}>", size if space == "dram" else 0


@pytest.mark.parametrize("seed", range(30))
def test_every_tensor_of_a_random_graph_is_counted_or_the_account_is_an_error(seed):
    chance, aliases, lines, live = random.Random(seed), [], [], {}
    first, first_size = random_type(chance, aliases)
    peak = first_size
    for number in range(30):
        if live and chance.random() < 0.4:
            live.pop(name := chance.choice(list(live)))
            lines.append(free(name))
            continue
        types, sizes = zip(*(random_type(chance, aliases) for _ in range(chance.randint(1, 3))), strict=True)
        grouped = len(types) > 1 and chance.random() < 0.5
        names = [f"%{number}#{n}" if grouped else f"%v{number}_{n}" for n in range(len(types))]
        defined = f"%{number}:{len(types)}" if grouped else ", ".join(names)
        attributes = chance.choice(["", ' <{name = "} -> %x : @main"}>', " <{v = dense<1> : tensor<9xf32>}>"])
        results = types[0] if len(types) == 1 else f"({', '.join(types)})"
        operand = chance.choice([*live, "%arg0"])
        lines.append(f'{defined} = "ttnn.add"({operand}){attributes} : ({first}) -> {results} loc("-":1:1)')
        live.update(zip(names, sizes, strict=True))
        peak = max(peak, first_size + sum(live.values()))
    text = "\n".join([*aliases, ttnn(function("main", [first], *lines, "return"))])
    assert account_of(text).memory.peak_bytes == peak

    # A stray character, and a text that ends early, never make it smaller in silence.
    for _ in range(30):
        at = chance.randrange(len(text))
        for damaged in (text[:at] + chance.choice("?;\n") + text[at:], text[:at]):
            with suppress(UnreadableTtnnError):
                assert account_of(damaged).memory.peak_bytes >= peak


def held(size):
    return Held(size, size // 2, size)


def graph_of(*arguments, own=1):
    peak = sum(one.dram_bytes for one in arguments) + own
    sizes = {"weights_bytes": peak - own, "peak_bytes": peak, "bfloat16_bytes": peak // 2, "op_bytes": own}
    return Memory(dram_bytes=110, usable_bytes=100, arguments=arguments, **sizes)


@pytest.mark.parametrize(
    ("second", "weights", "peak"), [((0, 1), 70, 71), ((2, 1), 130, 131), ((None, None), 70, 141)]
)
def test_graphs_run_beside_what_the_earlier_left_and_a_shared_tensor_counts_once(second, weights, peak):
    graph = graph_of(held(60), held(10))
    _, memory = together([(graph, (0, 1)), (graph, second)])
    assert (memory.weights_bytes, memory.peak_bytes, memory.bfloat16_bytes) == (weights, peak, peak // 2)


def test_an_early_peak_is_not_added_to_later_weights():
    index, memory = together([(graph_of(held(10), own=80), [0]), (graph_of(held(50)), [1])])
    assert (index, memory.peak_bytes, memory.weights_bytes, memory.graphs) == (0, 90, 60, 2)
