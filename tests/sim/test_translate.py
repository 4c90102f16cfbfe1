"""The translator keeps every setting, refuses what it does not know, and lets no text through."""

import ast
import math
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sim.ttnn_text import F32, call, graph, one_call
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.attributes import Dense, parse_attributes
from ttchop.ir.translate.script import translate
from ttchop.targets.sim.cost import estimate

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)
MATMUL = (
    "transpose_a = false, transpose_b = true, "
    "compute_config = #ttnn.device_compute_kernel_config<math_fidelity = hifi2, fp32_dest_acc_en = true>, "
    'activation = "relu"'
)
PROGRAM = (
    "matmul_program_config = #ttnn.matmul_multi_core_reuse_multi_cast_program_config<"
    "compute_with_storage_grid_size = #ttnn.core_coord<8, 4>, in0_block_w = 1, out_subblock_h = 1, "
    "out_subblock_w = 1, out_block_h = 1, out_block_w = 1, per_core_m = 2, per_core_n = 3, "
    "transpose_mcast = false, fused_activation = #ttnn.unary_with_param<op_type = relu>, fuse_batch = true>"
)
SAMPLE = graph(
    call("matmul", ["arg0", "arg0"], f"{MATMUL}, {PROGRAM}"),
    call("constant", [], "value = dense<1.500000e+00> : tensor<32x32xf32>"),
    call("linear", [0, 1], MATMUL),
    call("pad", [2], "padding = array<i32: 0, 0, 0, 0>, use_multicore = true, value = 0xFF800000 : f32"),
    call("repeat", [3], "repeat_dims = #ttnn.shape<1x1>"),
)


def statements(text):
    """The statements of a script's `forward`, each on one line and with its configs written out."""
    body = ast.parse(translate(text).text).body
    configs = {one.targets[0].id: ast.unparse(one.value) for one in body if isinstance(one, ast.Assign)}
    lines = [ast.unparse(one) for one in next(one for one in body if isinstance(one, ast.FunctionDef)).body]
    for name, code in configs.items():
        lines = [line.replace(f"={name}", f"={code}") for line in lines]
    return lines


def test_a_call_keeps_its_settings_and_takes_the_rest_from_its_type():
    assert statements(graph(call("matmul", ["arg0", "arg0"], MATMUL))) == [
        "arg0 = from_array(inputs[0], ttnn.float32, ttnn.TILE_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG)",
        "v0 = ttnn.matmul(arg0, arg0, transpose_a=False, transpose_b=True, compute_kernel_config="
        "ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi2, fp32_dest_acc_en=True), "
        "activation='relu', dtype=ttnn.float32, memory_config=ttnn.DRAM_MEMORY_CONFIG)",
        "return [v0]",
    ]


def test_an_activation_that_the_program_config_has_is_not_applied_twice():
    line = statements(SAMPLE)[1]
    assert "per_core_M=2, per_core_N=3" in line and "grid_size=ttnn.CoreCoord(8, 4)" in line
    assert (
        line.count("activation=")
        == line.count("fused_activation=ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU)")
        == 1
    )


def test_a_compute_config_starts_from_the_runtimes_defaults():
    attributes = (
        "dimension = 1 : si32, compute_config = #ttnn.device_compute_kernel_config<packer_l1_acc = true>"
    )
    assert (
        "(math_fidelity=ttnn.MathFidelity.LoFi, packer_l1_acc=True)"
        in statements(graph(call("softmax", ["arg0"], attributes)))[1]
    )


@pytest.mark.parametrize(
    ("attributes", "passed"),
    [
        ("", "MathFidelity.HiFi4, math_approx_mode=True, fp32_dest_acc_en=True, packer_l1_acc=False)"),
        ("compute_config = #ttnn.device_compute_kernel_config<math_fidelity = hifi2>", "MathFidelity.HiFi2)"),
        ("conv3d_config = #ttnn.conv3d_config<c_in_block = 32>", "grid_size=ttnn.CoreCoord(*CORES)"),
    ],
)
def test_conv3d_gets_what_the_runtime_supplies(attributes, passed):
    line = statements(graph(call("conv3d", ["arg0", "arg0"], attributes)))[1]
    assert passed in line and line.count("compute_kernel_config=") == 1


def test_float16_runs_as_bfloat16_so_its_bits_cannot_be_read():
    assert "dtype=ttnn.bfloat16" in statements(one_call("typecast", ["4xf32"], "4xf16"))[1]
    assert parse_attributes('v = dense<"0x003C00FC"> : tensor<2xf16>').fields == {"v": Dense([1, -math.inf])}
    with pytest.raises(UntranslatableError, match="a bitcast of float16"):
        translate(one_call("bitcast_convert", ["4xf16"], "4xui16"))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (graph(call("rows_gather", ["arg0"])), "the op ttnn.rows_gather"),
        (graph(call("exp", ["arg0"], "approximate = true")), "the attribute approximate of ttnn.exp"),
        (graph(call("exp", ["arg0"], "approximate")), "an attribute of ttnn.exp that has no value"),
        (graph(call("exp", ["arg0"])).replace(" : (", " {hint = 1} : ("), "the attribute hint of ttnn.exp"),
        (graph(call("exp", ["arg0", "arg0"])), "ttnn.exp with 2 operands"),
        (graph(call("exp", [7])), "the operand %7 of ttnn.exp"),
        (SAMPLE.replace("fp32_dest_acc_en", "throttle"), "the setting of .*kernel_config throttle"),
        (SAMPLE.replace("hifi2", "hifi9"), "the value 'hifi9'"),
        (SAMPLE.replace('"relu"', '"swiglu"'), "the value 'swiglu'"),
        (SAMPLE.replace("32x32, f32", "32x32, bfp_f2"), "the dtype bfp_f2"),
        (SAMPLE.replace("32x32, f32", "16x32, f32"), "tiles of"),
        (SAMPLE.replace("<interleaved>>", "<interleaved>, exact_grid = true>"), "the layout"),
        (SAMPLE.replace("dense<1.500000e+00>", "dense_resource<blob>"), "the attributes"),
        (graph(call("exp", ["arg0"], "ttnn.fused_swiglu")), "an attribute of ttnn.exp that has no value"),
        ("", "without a function main"),
    ],
)
def test_what_it_does_not_know_is_named(text, named):
    with pytest.raises(UntranslatableError, match=named):
        translate(text)


def words_of(script):
    return {
        getattr(node, field, None) for node in ast.walk(ast.parse(script)) for field in ("id", "attr", "arg")
    }


@SEEDED
@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 12),
    st.sampled_from(["", '"', "'", "\n", "\r", ")", "(", ",", "#", "\\", "<", ">", " = ", "%", "]", "\0"]),
    st.sampled_from(["EVIL", "EVIL()", "", "9" * 30, "0x", "-"]),
)
def test_no_text_of_the_ir_reaches_a_script(at, cut, quote, payload):
    try:
        script = translate(SAMPLE[:at] + quote + payload + quote + SAMPLE[at + cut :]).text
    except UntranslatableError:
        return
    assert "EVIL" not in script
    assert {
        word for word in words_of(script) - words_of(translate(SAMPLE).text) if not word[-1].isdigit()
    } <= {
        "CoreRangeSet",
        "LoFi",
    }


@SEEDED
@given(st.lists(st.floats(width=32), min_size=1, max_size=6))
def test_a_constant_has_the_same_bits_in_each_form(values):
    def bits(found):
        return [None if math.isnan(one) else struct.pack("<f", one) for one in found]

    blob = '"0x' + struct.pack(f"<{len(values)}f", *values).hex().upper() + '"'
    listed = [f"{one:.8E}" if math.isfinite(one) else "0x" + struct.pack(">f", one).hex() for one in values]
    for form in (blob, f"[{', '.join(listed)}]"):
        found = parse_attributes(f"value = dense<{form}> : tensor<{len(values)}xf32>").fields["value"]
        assert bits(found.values) == bits(values)


def test_bfloat16_constants():
    for form in ('"0x803F80FF"', "[1.000000e+00, 0xFF80]"):
        assert parse_attributes(f"v = dense<{form}> : tensor<2xbf16>").fields == {
            "v": Dense([1.0, -math.inf])
        }


def test_a_matmuls_cost_grows_with_its_multiply_adds():
    def seconds(inner):
        wide = F32.replace("32x32", f"32x{inner}")
        return estimate(
            graph(call("matmul", ["arg0", "arg0"], MATMUL)).replace(f"%arg0: {F32}", f"%arg0: {wide}")
        )

    assert seconds(23_040) - seconds(32) == pytest.approx(32 * 32 * 23_008 / 23e6)
    assert estimate("not TTNN") == 0
