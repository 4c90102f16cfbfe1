"""Reading IR: its graph, its locations, and a module's part of it."""

import pytest
from msgspec.structs import replace

from tests.report.records import BLOBS, HOSTILE, blob, failing, lowered, model, stablehlo
from ttchop.errors import InputError
from ttchop.ir.locations import lowered_lines, op_line
from ttchop.ir.op_graph import parse_graph
from ttchop.report.graph import graph_dot, graph_json
from ttchop.report.ir import module_ir
from ttchop.report.view import Blobs, View

REGIONS = """module {
  func.func @main(%arg0: tensor<4xf32> {ttir.name = "}%no"}) -> tensor<f32> {
    %cst = stablehlo.constant dense<0.0> : tensor<f32>
    %0:2 = "stablehlo.reduce_window"(%arg0, %cst) ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %2 = stablehlo.add %a, %cst : tensor<f32>
      stablehlo.return %2 : tensor<f32>
    }) : (tensor<4xf32>, tensor<f32>) -> (tensor<f32>, tensor<i32>)
    %1 = call @helper(%0#1) : (tensor<i32>) -> tensor<f32>
    return %1 : tensor<f32>
  }
  func.func private @helper(%arg0: tensor<i32>) -> tensor<f32> {
    %0 = stablehlo.convert %arg0 : (tensor<i32>) -> tensor<f32>
    return %0 : tensor<f32>
  }
}
"""


def edges(text):
    graph = graph_json(text)
    names = {node["id"]: f"{node['op']}:{node['line']}" for node in graph["nodes"]}
    return [f"{names[edge['from']]} {names[edge['to']]}" for edge in graph["edges"]]


def listing(name, level, analysis=None):
    analysis = analysis or failing()
    return module_ir(View(model(analysis), analysis, Blobs(BLOBS.get)), name, level)


def test_regions_belong_to_their_op_and_values_to_their_function():
    assert edges(REGIONS) == [
        "input:2 stablehlo.reduce_window:4",
        "stablehlo.constant:3 stablehlo.reduce_window:4",
        "stablehlo.reduce_window:4 call:9",
        "call:9 return:10",
        "input:12 stablehlo.convert:13",
        "stablehlo.convert:13 return:14",
    ]
    window = parse_graph(REGIONS).nodes[2]
    assert (window.last_line, window.type) == (8, "(tensor<f32>, tensor<i32>)")
    assert op_line(REGIONS, "stablehlo.reduce_window") == 4


def test_aten_calls_are_a_graph_too():
    text = "%1, %2 = aten.max.dim(%0, 1) : f32[4], i64[4]\n%3 = aten.add.Tensor(%2, '%9') : i64[4]\n"
    assert edges(text) == ["input:1 aten.max.dim:1", "aten.max.dim:1 aten.add.Tensor:2"]


def test_any_title_stays_one_string_in_dot():
    first = graph_dot(parse_graph(stablehlo("abs")), HOSTILE).split("\n")[0]
    assert first.replace("\\\\", "").replace('\\"', "").count('"') == 2


def test_locations_are_followed_through_aliases_fusions_and_regions():
    text = """#loc1 = loc("-":3:10)
func.func @main() {
  %0 = "ttir.a"() : () -> f32 loc(#loc1)
  %1 = "ttir.b"(%0) ({
    "ttir.yield"() : () -> () loc(unknown)
  }) : (f32) -> f32 loc(#loc3)
  %2 = "ttir.c"() : () -> f32 loc("model.py":3:1)
  return %1 : f32 loc(#loc1)
} loc(#loc1)
#loc2 = loc("name"("-":7:2))
#loc3 = loc(fused[#loc1, #loc2, #loc3])
"""
    assert lowered_lines(text) == {3: [3, 4], 7: [4]}


@pytest.mark.parametrize("name", ["stem", "mod_001_stem"])
def test_a_module_is_found_by_path_or_id(name):
    assert listing(name, "stablehlo").text() == stablehlo("abs", "abs", "negate")
    assert listing(name, "ttnn").text() == lowered("ttnn", "abs", "abs", "negate")
    assert listing(name, "aten").text().startswith("%1 = aten.abs.default(%0)")


@pytest.mark.parametrize("name", ["", "root", "(root)"])
def test_the_root_has_aliases(name):
    assert listing(name, "stablehlo").module == "full_model"


def test_a_module_named_root_wins_over_the_alias():
    modules = failing().modules
    found = listing("root", "stablehlo", failing(modules=(*modules, replace(modules[1], path="root"))))
    assert (found.module, found.text()) == ("root", stablehlo("abs", "abs", "negate"))


@pytest.mark.parametrize("level", ["stablehlo", "ttir", "ttnn"])
def test_a_module_that_passed_in_its_parent_gets_its_own_ops(level):
    found = listing("stem.second", level)
    assert [node.op for node in found.graph().nodes] == ["input", f"{level}.negate"]
    assert "abs" not in found.text()
    assert "ttchop build model.py --module stem.second" in found.notes[0]


def test_a_module_whose_op_was_fused_into_another_modules_gets_that_op():
    base = failing()
    stem = base.tests["stem"]
    fused = replace(stem, verdict=replace(stem.verdict, ttnn=blob(lowered("ttnn", "abs", "abs"))))
    found = listing("stem.second", "ttnn", failing(tests=base.tests | {"stem": fused}))
    assert [(node.op, node.line) for node in found.graph().nodes] == [("input", 4), ("ttnn.abs", 5)]
    assert found.notes[0].endswith("most likely fused or merged with other modules': ttnn.abs")


def test_a_module_under_a_copy_gets_the_ops_of_its_twin():
    base = failing()
    stem, second = base.modules[1], base.modules[3]
    copies = (replace(stem, path="other"), replace(second, path="other.second", parent="other"))
    assert "ttir.negate" in listing("other.second", "ttir", failing(modules=base.modules + copies)).text()


@pytest.mark.parametrize(
    ("name", "level", "why"),
    [
        ("block.suspect", "ttir", "got as far as StableHLO: failed to legalize"),
        ("spare", "stablehlo", "never called"),
        ("suspect", "stablehlo", r"Did you mean block.suspect\?"),
        ("zzz", "stablehlo", "It has full_model, stem,"),
    ],
)
def test_where_there_is_no_ir_it_says_why(name, level, why):
    with pytest.raises(InputError, match=why):
        listing(name, level)
