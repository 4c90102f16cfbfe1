"""Where an op lands in the lowered IR, on programs in the shapes that the compiler gives."""

import pytest

from ttchop.ir.lowering import Lowering


def program(*statements):
    """Returns StableHLO from statements such as "add %0, %x". The first defines %0, and is on line 2."""
    body = "".join(f"  %{n} = stablehlo.{one} : f32\n" for n, one in enumerate(statements))
    return f"func.func @main(%x: f32, %w: f32) {{\n{body}  return %{len(statements) - 1} : f32\n}}\n"


def function(name, *statements):
    """Returns TTNN from triples: an op, its operands, and the number of the statement that it came from."""
    body = "".join(
        f'  %{n} = "ttnn.{op}"({operands}) : () -> f32 loc("-":{source + 2}:1)\n'
        for n, (op, operands, source) in enumerate(statements)
    )
    return f"func.func @{name}(%x: f32, %w: f32) {{\n{body}}}\n"


def lowering(source, *statements, alone=(), origins=(), helper=""):
    """`alone` and `origins` have an item for each statement of `source`."""
    ops = {n: (f"ttnn.{op}",) for n, op in enumerate(alone, 2)}
    text = helper + function("main", *statements)
    return Lowering(program(*source), text, dict(enumerate(origins, 2)), lambda line: ops.get(line, ()))


def landings(source, *statements, helper="", **known):
    """Returns each op's fate, with the value and the op at which it lands."""
    found = lowering(source, *statements, helper=helper, **known)
    lines = (helper + function("main", *statements)).split("\n")
    return [
        " ".join([one.fate, *(lines[n - 1].split()[0] for n in one.lines[:1]), *one.ops[:1]])
        for one in map(found.landing, range(2, len(source) + 2))
    ]


ARGUMENT = -1  # the compiler locates an input's conversion at the function's first line


def test_an_op_lands_on_its_work_and_not_on_what_prepares_it():
    helper = function("main_const_eval_0", ("reshape", "%w", 0))
    made = [("get_device", "", 0), ("permute", "%x", 0), ("avg_pool2d", "%1", 0), ("multiply", "%2", 0)]
    made += [("reshape", "%3", 0), ("deallocate", "%3", 0)]
    assert landings(["reduce_window %x"], *made, helper=helper) == ["lowered %2 ttnn.avg_pool2d"]
    assert len(lowering(["reduce_window %x"], *made, helper=helper).landing(2).lines) == 5


def test_a_fused_op_lands_on_the_op_that_grew():
    source = ["abs %x", "transpose %w", "dot_general %0, %1", "add %2, %w"]
    found = landings(source, ("abs", "%x", 0), ("linear", "%0", 3), alone=["abs", "permute", "matmul", "add"])
    assert found == [
        "lowered %0 ttnn.abs",
        *(f"{fate} %1 ttnn.linear" for fate in ("folded", "fused", "grown")),
    ]


def test_an_op_stays_with_its_own_call_between_two_that_grew():
    source = ["reduce %x", "multiply %0, %w", "dot_general %1, %w", "add %2, %w"]
    known = {"alone": ["sum", "multiply", "matmul", "add"], "origins": ["mean", "mean", "addmm", "addmm"]}
    found = landings(source, ("mean", "%x", 0), ("linear", "%0", 3), **known)
    assert found[1:3] == ["fused %0 ttnn.mean", "fused %1 ttnn.linear"]


def test_an_activation_goes_into_the_op_before_it():
    source = ["convolution %x, %w", "maximum %0, %w", "abs %1"]
    assert landings(source, ("conv2d", "%x", 0), ("abs", "%0", 2))[1] == "fused %0 ttnn.conv2d"


def test_the_parts_of_a_fusion_that_was_undone_find_their_own_kind():
    source = ["dot_general %x, %w", "exponential %0", "dot_general %1, %w"]
    made = [("matmul", "%x", 2), ("softmax", "%0", 2), ("matmul", "%1", 2), ("where", "%2", 2)]
    found = landings(source, *made[:3], alone=["matmul", "exp", "matmul"])
    assert found == ["fused %0 ttnn.matmul", "fused %1 ttnn.softmax", "grown %2 ttnn.matmul"]
    assert landings(source, *made, alone=["matmul", "exp", "matmul"])[2] == "grown %2 ttnn.matmul"


def test_products_that_were_joined_land_on_the_wide_one():
    made = [("matmul", "%x", 0), ("slice_static", "%0", 0), ("slice_static", "%0", 1)]
    found = landings(["dot_general %x, %w", "dot_general %x, %x"], *made, alone=["matmul"] * 2)
    assert found == ["lowered %0 ttnn.matmul", "fused %0 ttnn.matmul"]


def test_an_op_that_repeats_another_lands_on_that_one():
    source = ["abs %x", "negate %0", "abs %x", "negate %2", "add %1, %3"]
    found = landings(source, ("abs", "%x", 0), ("neg", "%0", 1), ("add", "%1, %1", 4))
    assert found[2:4] == ["merged %0 ttnn.abs", "merged %1 ttnn.neg"]


@pytest.mark.parametrize("source", [["reshape %x"], ["iota", "abs %0"]])
def test_an_op_with_no_neighbour_lands_nowhere(source):
    assert set(landings(source, ("to_layout", "%x", ARGUMENT))) == {"folded"}


def test_nothing_is_said_of_ir_without_locations():
    assert Lowering(program("abs %x"), '%0 = "ttnn.abs"(%x) : (f32) -> f32\n').landing(2) is None


def test_the_conversions_of_an_input_belong_to_every_op_that_shares_them():
    made = [("to_layout", "%x", ARGUMENT), ("typecast", "%0", 0), ("conv2d", "%1", 0), ("permute", "%2", 0)]
    made += [("conv2d", "%1", 1), ("abs", "%3", 2)]
    found = lowering(["convolution %x, %w", "convolution %x, %x", "abs %0"], *made)
    assert found.input_conversions(found.made_from(3)) == {2, 3}
    assert found.input_conversions(found.made_from(4)) == set()  # the permute is the first one's result
