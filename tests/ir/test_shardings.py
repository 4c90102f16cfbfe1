"""Shardings as text, and the parts of a sharded graph."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttchop.ir.shardings import LINES_ADDED, sharded_program, spec_in, with_shardings, without_shardings
from ttchop.ir.worker import mlir
from ttchop.ir.worker.parts import Parts
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.machines import MACHINES, chips_in
from ttchop.records.sharding import shard_of, shard_shape, spec_text

MLP = """module {
  func.func @main(%x: tensor<8x16xf32>,
      %up: tensor<16x64xf32> {ttcore.argument_type = "parameter", ttcore.weight_dtype = "bfp_bf8"},
      %scale: tensor<f32>) -> tensor<8x4x16xf32> {
    %0 = stablehlo.dot_general %x, %up, contracting_dims = [1] x [0]
      : (tensor<8x16xf32>, tensor<16x64xf32>) -> tensor<8x64xf32>
    %1 = stablehlo.composite "some.op" %0 {decomposition = @twice} : (tensor<8x64xf32>) -> tensor<8x64xf32>
    %2 = stablehlo.broadcast_in_dim %scale, dims = [] : (tensor<f32>) -> tensor<8x64xf32>
    %3 = stablehlo.multiply %1, %2 : tensor<8x64xf32>
    %4 = stablehlo.reshape %3 : (tensor<8x64xf32>) -> tensor<8x4x16xf32>
    %5 = stablehlo.negate %4 : tensor<8x4x16xf32>
    return %5 : tensor<8x4x16xf32>
  }
  func.func private @twice(%a: tensor<8x64xf32>) -> tensor<8x64xf32> {
    %0 = stablehlo.add %a, %a : tensor<8x64xf32>
    return %0 : tensor<8x64xf32>
  }
}"""
SPECS = [((0,), ()), ((), (1,)), ()]


@pytest.fixture(scope="module")
def exported():
    blobs = {}
    graph = Splitter(read_graphs(mlir.parse(MLP))["main"], blobs).split(lambda op: 0)
    return graph, blobs[graph.program.text]


def test_every_argument_is_annotated_and_each_op_moves_down_alike(exported):
    text = exported[1].decode()
    sharded = with_shardings(text, (2, 4), SPECS)
    [main] = [op for op in mlir.parse(sharded).body.operations if str(op.name) == '"main"']
    attributes = [str(one) for one in main.attributes["arg_attrs"]]
    assert [spec_in(one) for one in attributes] == SPECS
    assert all("sdy.sharding" in one for one in attributes) and "bfp_bf8" in attributes[1]
    assert sharded.split("\n")[2 + LINES_ADDED :] == text.split("\n")[2:]
    assert without_shardings(sharded).replace("\n\n", "\n", 1) == text


@pytest.mark.parametrize(
    ("op", "specs"),
    [
        ("dot_general", [((0,), ()), ((), (1,))]),
        ("multiply", [((0,), (1,)), ((0,), (1,))]),  # through a composite, and backwards to the broadcast
        ("negate", [((0,), (1,), ())]),
    ],
)
def test_a_part_keeps_the_shardings_that_reach_it(exported, op, specs):
    graph, text = exported
    whole, _ = sharded_program(graph.program, text, (2, 4), SPECS)
    [line] = next(one.lines for one in graph.ops if one.program.op == f"stablehlo.{op}")
    part, part_text = Parts(text.decode(), whole).of([line + LINES_ADDED])
    assert (part.mesh, [one.spec for one in part.inputs]) == ((2, 4), specs)
    assert f"stablehlo.{op}" in str(mlir.parse(part_text.decode()))


def test_a_split_over_a_part_of_an_axis_is_said_and_is_not_given_to_an_argument(exported):
    graph, text = exported
    parts = Parts(text.decode(), sharded_program(graph.program, text, (1, 8), [(), ((), (1,)), ()])[0])
    [line] = next(one.lines for one in graph.ops if one.program.op == "stablehlo.reshape")
    assert [one.text for one in parts.shardings_at(line + LINES_ADDED, ("batch", "model"))] == [
        'operand 8x64xf32 (None, "model")',
        'result 8x4x16xf32 (None, "model", "model"), over a part of the axis',
    ]
    assert parts.result_specs() == [()]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.sampled_from(sorted({mesh for info in MACHINES.values() for mesh in info.meshes})),
    st.permutations([0, 1]),
    st.lists(st.integers(0, 2), min_size=2, max_size=2),
)
def test_the_chips_parts_cover_a_tensor_evenly(mesh, order, dimensions):
    spec = tuple(tuple(axis for axis in order if dimensions[axis] == own) for own in range(2))
    covered = np.zeros((32, 64), int)
    for chip in range(chips_in(mesh)):
        index = shard_of(covered.shape, spec, mesh, chip)
        assert covered[index].shape == shard_shape(covered.shape, spec, mesh)
        covered[index] += 1
    copies = np.prod([size for axis, size in enumerate(mesh) if axis not in itertools.chain(*spec)])
    assert (covered == copies).all()


def test_the_first_axis_of_a_dimension_is_the_outer_one():
    starts = [
        [shard_of((8,), (axes,), (2, 4), chip)[0].start for chip in range(8)] for axes in [(0, 1), (1, 0)]
    ]
    assert starts == [[0, 1, 2, 3, 4, 5, 6, 7], [0, 2, 4, 6, 1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("spec", "text"),
    [((), "replicated"), (((1,),), '("model",)'), (((), (0, 1)), '(None, ("batch", "model"))')],
)
def test_a_spec_is_shown_as_a_model_would_give_it(spec, text):
    assert spec_text(spec, ("batch", "model")) == text
