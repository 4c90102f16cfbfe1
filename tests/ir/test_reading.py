"""Particular programs: what the reader and the splitter make of them, and what they refuse."""

import pytest

from ttchop.ir.text import MAX_NESTING, MAX_OPS, UnreadableError, check_limits, without_locations
from ttchop.ir.worker import functions, mlir
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter


def graphs(text):
    return read_graphs(mlir.parse(text.replace("TT", "tensor<4xf32>")))


def programs(text):
    """Each unique op's program with its text."""
    blobs = {}
    ops = Splitter(graphs(text)["main"], blobs).split(lambda op: 0).ops
    return [(op.program, blobs[op.program.text].decode()) for op in ops]


def function(head, *body):
    return "\n".join([f"func.func {head}(%x: TT) -> TT {{", *body, "return %y : TT }\n"])


ABS = "%y = stablehlo.abs %x : TT"


def call(name, result="%y", given="%x"):
    return f"{result} = func.call @{name}({given}) : (TT) -> TT"


def test_ops_that_differ_only_in_a_constant_stay_apart():
    found = programs(
        function(
            "@main",
            *(f"%c{n} = stablehlo.constant dense<{value}.0> : TT" for n, value in enumerate([2, 3, 2])),
            "%0 = stablehlo.power %x, %c0 : TT",
            "%1 = stablehlo.power %0, %c1 : TT",
            "%y = stablehlo.power %1, %c2 : TT",
        )
    )
    assert [len(program.inputs) for program, _ in found] == [1, 1]
    assert ["dense<2.0" in text for _, text in found] == [True, False]


def test_a_chain_of_constants_may_be_longer_than_the_stack():
    chain = [f"%c{n + 1} = stablehlo.convert %c{n} : TT" for n in range(1200)]
    first, last = "%c0 = stablehlo.constant dense<1.0> : TT", "%y = stablehlo.add %x, %c1200 : TT"
    [(_, text)] = programs(function("@main", first, *chain, last))
    assert text.count("stablehlo.convert") == 1200


@pytest.mark.parametrize(("used", "dtypes"), [("%a", ["f32"]), ("%x", ["f32", "i32"])])
def test_only_results_in_use_are_returned_unless_none_is(used, dtypes):
    two = "%a, %b = stablehlo.custom_call @two(%x) : (TT) -> (TT, tensor<4xi32>)"
    (program, _), _ = programs(function("@main", two, f"%y = stablehlo.abs {used} : TT"))
    assert [tensor.dtype for tensor in program.outputs] == dtypes


def test_an_op_whose_tuple_is_never_opened_returns_what_is_in_it():
    packing = "%t = stablehlo.custom_call @pack(%x) : (TT) -> tuple<TT, tuple<tensor<i1>>>"
    (program, _), _ = programs(function("@main", packing, ABS))
    assert list(map(str, program.outputs)) == ["4xf32", "i1"]


def test_a_custom_call_keeps_its_layouts_and_loses_its_sharding():
    layout = "[dense<0> : tensor<1xindex>]"
    marks = f'operand_layouts = {layout}, result_layouts = {layout}, mhlo.sharding = "{{replicated}}"'
    [(_, text)] = programs(function("@main", f"%y = stablehlo.custom_call @f(%x) {{{marks}}} : (TT) -> TT"))
    assert "result_layouts" in text
    assert "sharding" not in text


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (function("@a", ABS) + function("@b", ABS), ["a", "b"]),
        (function("private @a", ABS) + function("private @b", call("a")), ["b"]),
        (function("@main", call("a")) + function("@a", ABS) + function("@b", ABS), ["main", "b"]),
        (function("@main", ABS) + function("private @dead", call("a")) + function("@a", ABS), ["main", "a"]),
        (f"module {{ {function('@main', ABS)} }}\n" * 2, ["main", "main'"]),
    ],
)
def test_entry_points(text, names):
    assert list(graphs(text)) == names


def doubling(levels):
    steps = (
        function(f"private @f{n}", call(f"f{n + 1}", "%0"), call(f"f{n + 1}", given="%0"))
        for n in range(levels)
    )
    return function("@main", call("f0")) + "".join(steps) + function(f"private @f{levels}", ABS)


HALF = "tensor<2xf32>"
SHARDED = "sdy.mesh @m = <['a'=2]>\n".replace("'", '"') + function(
    "@main",
    '%y = sdy.manual_computation(%x) in_shardings=[<@m, [{"a"}]>] out_shardings=[<@m, [{"a"}]>]',
    f'manual_axes={{"a"}} (%h: {HALF}) {{ sdy.return %h : {HALF} }} : (TT) -> TT',
)


@pytest.mark.parametrize(
    ("text", "message", "line"),
    [
        (function("@main", call("a")) + function("private @a", call("main")), "@main calls itself", 5),
        (function("@main", call("a")) + "func.func private @a(TT) -> TT", "@a has no body", 2),
        (doubling(40), "limit of 500,000 ops", 0),
        (doubling(functions.MAX_DEPTH), "deeper than the limit of 64", 257),
        (function("@main", "%y = stablehlo.constant dense_resource<__elided__> : TT"), "elided", 2),
        (function("@main", '%y = "other.op"(%x) : (TT) -> TT'), "other.op is not StableHLO", 2),
        (function("@main", "", "%y = stablehlo.abs %z : TT"), "undeclared SSA value", 3),
        (SHARDED, "sharded over several chips", 3),
        (
            function(
                "@main",
                f"%h = stablehlo.custom_call @SPMDFullToShardShape(%x) : (TT) -> {HALF}",
                f"%y = stablehlo.custom_call @SPMDShardToFullShape(%h) : ({HALF}) -> TT",
            ),
            "sharded over several chips",
            2,
        ),
    ],
    ids=range(9),
)
def test_refusals_give_their_line(text, message, line):
    with pytest.raises(UnreadableError, match=message) as refusal:
        graphs(text)
    assert refusal.value.line == line


def test_nesting_is_limited_and_counts_no_string_comment_or_arrow():
    check_limits("[" * MAX_NESTING + ' "[[\\"[" // ((\n -> <= ' + "]" * MAX_NESTING)
    with pytest.raises(UnreadableError, match="limit of 256") as refusal:
        check_limits("\n" + "(->" * (MAX_NESTING + 1))
    assert refusal.value.line == 2


def test_too_many_ops_are_refused_unparsed():
    with pytest.raises(UnreadableError, match="limit of 500,000 ops"):
        check_limits("\n%0 = x" * (MAX_OPS + 1))


def test_only_locations_are_taken_out_and_no_line_moves():
    kept = '#loc1 = loc("a")\n%0 = call @loc(%loc) {s = "loc(x)"} // loc(\n'
    assert without_locations(kept + 'a loc(callsite("f("(#loc1)\nat #loc2)) b') == kept + "a \n b"


def test_a_weights_dtype_moves_from_its_marker_to_the_arguments_of_each_program():
    text = """func.func @main(%x: T, %w: T {ttcore.argument_type = "parameter"}) -> T {
      %0 = stablehlo.custom_call @tt.weight_dtype_override(%w) {mhlo.frontend_attributes = {OWN}} : (T) -> T
      %1 = stablehlo.transpose %0, dims = [1, 0] : (T) -> T
      %2 = stablehlo.dot %x, %1 : (T, T) -> T
      return %2 : T
    }"""
    own, blobs = 'ttcore.weight_dtype = "bfp_bf4"', {}
    graph = read_graphs(mlir.parse(text.replace("T", "tensor<4x4xbf16>").replace("OWN", own)))["main"]
    split = Splitter(graph, blobs).split(lambda op: 0)
    assert [one.program.op for one in split.ops] == ["stablehlo.transpose", "stablehlo.dot"]
    assert [blob.decode().count(own) for blob in blobs.values()] == [1, 1, 1]
