"""The forms besides plain StableHLO that tt-mlir reads. Each gives the program of its plain form."""

import struct

import pytest

from tests.ir.test_reading import ABS, function, graphs, programs
from ttchop.frontends.ir_files.worker import _export
from ttchop.ir.text import UnreadableError
from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import read_graphs


def using(constant, kind, blob=None, name="data"):
    """A module that gives a constant of the type `kind` to an op."""
    use = f"%y = stablehlo.custom_call @use(%x, %c) : (TT, tensor<{kind}>) -> TT"
    text = function("@main", f"%c = {constant} : tensor<{kind}>", use)
    if blob is not None:
        text += f'{{-# dialect_resources: {{ builtin: {{ {name}: "0x08000000{blob.hex()}" }} }} #-}}'
    return text


def plain(value, kind):
    return programs(using(f"stablehlo.constant dense<{value}>", kind))


@pytest.mark.parametrize(
    ("constant", "kind", "value"),
    [
        ("arith.constant dense<[1.5, 2.0]>", "2xf32", "[1.5, 2.0]"),
        ("arith.constant dense<7>", "i32", "7"),
        ("tensor.empty()", "2x3xbf16", "0.0"),
        ("tensor.empty()", "2xi1", "false"),
        ("tensor.empty()", "2xui8", "0"),
        ("tensor.empty()", "2xcomplex<f32>", "(0.0, 0.0)"),
    ],
)
def test_constants_of_other_dialects(constant, kind, value):
    assert programs(using(constant, kind)) == plain(value, kind)


@pytest.mark.parametrize("op", ["stablehlo.constant", "arith.constant"])
@pytest.mark.parametrize(
    ("kind", "blob", "value"),
    [
        ("2xf32", struct.pack("<2f", 1.5, -2), "[1.5, -2.0]"),
        ("f64", struct.pack("<d", 3), "3.0"),
        ("1x2xbf16", bytes.fromhex("803f40c0"), "[[1.0, -3.0]]"),
        ("2xi64", struct.pack("<2q", -1, 2**40), f"[-1, {2**40}]"),
        ("2x3xi1", bytes([1, 0, 0, 1, 1, 0]), "[[true, false, false], [true, true, false]]"),
        ("i1", b"\1", "true"),
        ("1xcomplex<f32>", struct.pack("<2f", 1, 2), "(1.0, 2.0)"),
    ],
)
def test_a_resource_is_read_into_its_constant(op, kind, blob, value):
    assert programs(using(f"{op} dense_resource<data>", kind, blob)) == plain(value, kind)


def test_a_resource_may_have_any_name_and_be_in_bytecode():
    text = using('stablehlo.constant dense_resource<"a b">', "2xi8", b"\1\2", '"a b"')
    assert programs(text) == plain("[1, 2]", "2xi8")
    bytecode = mlir._bytecode(mlir.parse(text.replace("TT", "tensor<4xf32>")))
    [constant, _] = read_graphs(mlir.parse(bytecode))["main"].ops
    assert constant.attributes == {"value": 'dense<"0x0102"> : tensor<2xi8>'}


def test_a_string_that_names_a_resource_stays_text():
    call = '%y = stablehlo.custom_call @f(%x) {backend_config = "dense_resource<a>"} : (TT) -> TT'
    [(_, text)] = programs(function("@main", call))
    assert '"dense_resource<a>"' in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (using("stablehlo.constant dense_resource<other>", "2xf32", bytes(8)), "outside the IR"),
        (using("stablehlo.constant dense_resource<data>", "2xf32", bytes(4)), "4 bytes, which are not 2 of"),
        (function("@main", "%c = arith.constant 1 : i32", ABS), "arith.constant is not StableHLO"),
        (function("@main", "%y = arith.addf %x, %x : TT"), "arith.addf is not StableHLO"),
    ],
    ids=range(4),
)
def test_what_tt_mlir_cannot_use_is_refused_with_its_line(text, message):
    with pytest.raises(UnreadableError, match=message) as refusal:
        graphs(text)
    assert refusal.value.line == 2


def test_a_collective_of_shardy_leaves_the_whole_tensor_as_it_is():
    sliced = '%s = sdy.all_slice [{"a"}] %x out_sharding=<@m, [{"a"}]> : TT'
    text = 'sdy.mesh @m = <["a"=2]>\n' + function("@main", sliced, ABS.replace("%x", "%s"))
    assert programs(text) == programs(function("@main", ABS))


def test_each_part_of_a_split_input_file_is_read_and_keeps_its_lines(tmp_path):
    def export(*bodies):
        text = "// -----\n".join(function("@main", body) for body in bodies)
        (tmp_path / "a.mlir").write_text(text.replace("TT", "tensor<4xf32>"))
        return _export(str(tmp_path / "a.mlir"), False).export

    made = export(ABS, ABS.replace("abs", "tanh"))
    assert [op.program.op for graph in made.graphs for op in graph.ops] == ["stablehlo.abs", "stablehlo.tanh"]
    assert [step.site.line for step in made.steps[1:]] == [2, 6]
    broken = export(ABS, ABS.replace("%x", "%z"))
    assert broken.steps[broken.error.step].site.line == 6
