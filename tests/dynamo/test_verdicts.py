"""What the default front end finds and does not find, where it says that is, and its graph breaks."""

import sys

import pytest

from tests.engine.project import BAD, GOOD, failures, module, net
from tests.workspace import QUICK

pytestmark = pytest.mark.slow

WEIGHT_NORM = "self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 4, 3), dim=2)"
PASSING = {
    "slice_past_start": net("x[:, -40:].abs()"),
    "cumsum_of_a_mask": net("(x > 0).cumsum(-1)"),
    "masked_scatter": net("x.masked_scatter(x > 0, -x)"),
    "weight_norm": net("self.conv(x[None])", init=WEIGHT_NORM),
    "bicubic": net("nn.functional.interpolate(x[None, None, :4, :4], size=8, mode='bicubic')"),
    "nearest_1d": net("nn.functional.interpolate(x[None], scale_factor=(2,))"),
    "float64": net(
        "x.double() @ x.double() + torch.linspace(0, 1, 32, dtype=torch.float64).to(x.device) * 0.3"
    ),
}
NUMPY = "x * x.new_tensor(numpy.arctan2(*[numpy.array(self.steps[:1])] * 2) / numpy.pi)"
TABLE = "self.table = torch.arange(32.0)"
GROUPED = "torch._grouped_mm(x.bfloat16(), x.bfloat16().expand(2, 32, 32).contiguous(), offs=self.offsets)"
NOT_TRACED = {
    "type_by_name": (net("(x > 0).type(x.type())"), "Tensor.type"),
    "crash": (
        net(GROUPED, init="self.register_buffer('offsets', torch.tensor([8, 32]).int())"),
        "aten::_grouped_mm",
    ),
}
LAYER = """
class Layer(nn.Module):
    def forward(self, x):
        return x.sin() * x.max().item()
"""
BREAKS = {
    "item": (net("x * x.max().item()"), "Tensor.item()"),
    "branch": (net(f"{GOOD} if x.sum() > 0 else -x"), "Data-dependent branching"),
    "loop": (
        net("for _ in range(2):\n    x = -x if x.sum() > 0 else x.abs()\nreturn x"),
        "Data-dependent branching",
    ),
    "print": (net(f"print('sum') or {GOOD}"), "print"),
    "fallback": (net("torch.fmax(x.sum(0), x).abs()"), "aten::fmax falls back to the host"),
}
LOADER = """
class ModelLoader:
    def __init__(self, variant=None):
        pass
    def load_model(self):
        return make()
    def load_inputs(self):
        return torch.randn(32, 32)
"""
OTHERS = {
    "compiled_branch": net(f"if not torch.compiler.is_compiling():\n    return x.sin()\nreturn {BAD}"),
    "numpy": net(NUMPY, "import numpy", "self.steps = [numpy.float64(0.3), numpy.float64(0.4)]"),
    "one_number": net("nn.functional.interpolate(x[None], scale_factor=2)"),
    "decomposed": net("x.roll(1, 0).tril()"),
    "layers": module(
        "x: self.layers(x)", "self.layers = nn.Sequential(Layer(), Layer(), Layer())", top=LAYER
    ),
    "attribute": net("x + self.table", init=TABLE),
    "moved_attribute": net("x + self.table.to(x.device)", init=TABLE),
    "closure": net("x + SHARED[0]", "SHARED = []").replace(
        "return self.suspect(self.before(x))",
        "SHARED.append(x.sin())\n        return self.suspect(self.before(x))",
    ),
}


@pytest.fixture(scope="module")
def built(shared):
    for name, source in PASSING.items():
        shared.add(name, source)
    for name, (source, _) in (NOT_TRACED | BREAKS).items():
        shared.add(name, source, allow_fallback=True)
    for name, source in OTHERS.items():
        shared.add(name, source, all_modules=name == "closure")
    shared.write("loader/model.py", OTHERS["attribute"].replace("def load_model", LOADER + "def make"))
    shared.list("loader")
    for name in ("item", "type_by_name"):
        shared.add(f"lazy_{name}", (NOT_TRACED | BREAKS)[name][0], front_end="torch-xla")
    return shared.build()


@pytest.fixture
def results(built):
    return built["models"]


def place(source, *words):
    lines = enumerate(source.splitlines(), 1)
    return f"model.py:{next(number for number, text in lines if any(word in text for word in words))}"


@pytest.mark.parametrize("name", PASSING)
def test_what_their_backend_rewrites_passes(results, name):
    assert [results[name][key] for key in ("findings", "untested", "graph_breaks", "notes")] == [[]] * 4


def test_only_the_compiled_branch_counts(results):
    result = results["compiled_branch"]
    assert [(one["kind"], one["torch_op"]) for one in result["findings"]] == [("unsupported", "aten::cummax")]
    assert result["untested"] == []


def test_dynamos_own_failure_is_a_finding(results):
    (found,) = results["numpy"]["findings"]
    expected = "trace_error", ["block.suspect"], place(OTHERS["numpy"], "arctan2")
    assert (found["kind"], found["modules"], found["source"]) == expected


def test_one_number_is_the_scale_of_two_axes_only(results):
    (found,) = results["one_number"]["findings"]
    expected = "trace_error", "aten::upsample_nearest1d", place(OTHERS["one_number"], "interpolate")
    assert (found["kind"], found["torch_op"], found["source"]) == expected
    assert "resizes 1: give a tuple" in found["message"]


def test_a_mode_given_by_position_is_taken_as_nearest(shared):
    shared.write("resize.py", net("nn.functional.interpolate(x[None, None], (7, 9), None, 'bilinear')"))
    result = shared.build("resize.py", "--target=cpu", "--dir=resize", flags=(), code=1)
    assert {one["kind"] for one in result["findings"]} == {"mismatch"}


def test_the_ops_of_a_decomposition_are_blamed_on_the_original_call(shared, results):
    (graph, *_) = shared.analysis(name="decomposed")["units"][0]["graphs"]
    origins = [one for op in graph["ops"] for one in op["origins"] if one["module"] == "block.suspect"]
    assert {one["source"] for one in origins} == {place(OTHERS["decomposed"], "roll")}
    assert {one["torch_op"] for one in origins} == {"aten::roll", "aten::tril"}


def test_a_module_alone_gets_the_tensors_that_it_reaches_through_a_global(results):
    assert (failures(results["closure"]), results["closure"]["modules"]["block.suspect"]) == ([], "success")


def test_a_plain_attribute_stays_on_the_host_where_only_to_moves_the_model(results):
    (found,) = results["loader"]["findings"]
    assert (found["kind"], found["modules"]) == ("trace_error", ["block.suspect"])
    assert "two different devices" in found["message"] and not results["loader"]["passed"]


def test_one_that_had_to_be_moved_is_noted(results):
    assert [results[name]["passed"] for name in ("attribute", "moved_attribute")] == [True, True]
    (note,) = results["attribute"]["notes"]
    assert "make it a buffer" in note and results["moved_attribute"]["notes"] == []


@pytest.mark.parametrize("name", [*NOT_TRACED, "lazy_type_by_name"])
def test_a_failed_export_names_its_op_and_has_a_script_that_fails(shared, results, name):
    source, op = NOT_TRACED[name.removeprefix("lazy_")]
    (found,) = results[name]["findings"]
    assert (found["kind"], found["torch_op"], found["modules"]) == ("trace_error", op, ["block.suspect"])
    assert found["source"] == place(source, ".type(", "_grouped_mm")
    script = f"ttchop-out/{found['repro']}/repro_torch.py"
    done = shared.run(sys.executable, script, code=-11 if name == "crash" else 1)
    assert "It runs on the CPU." in done.out or name == "crash"
    assert name == "crash" or "invalid type" in done.err


def test_replay_makes_the_call_of_a_function_that_dynamo_could_not_trace(shared, results):
    folder = f"ttchop-out/{results['type_by_name']['findings'][0]['repro']}"
    assert "Tensor.type: trace_error, fails the same way" in shared.ttchop("replay", folder, code=1).out


@pytest.mark.parametrize("name", [*BREAKS, "lazy_item"])
def test_a_graph_break_has_its_module_line_and_reason(results, name):
    source, reason = BREAKS[name.removeprefix("lazy_")]
    (found,) = results[name]["graph_breaks"]
    assert (found["module"], found["source"]) == ("block.suspect", place(source, "sum", "item"))
    assert reason in found["reason"]


def test_each_layer_that_shares_a_translation_has_its_break(results):
    assert [one["module"] for one in results["layers"]["graph_breaks"]] == [f"layers.{n}" for n in range(3)]


def test_every_report_lists_and_counts_the_breaks_at_their_present_lines(shared, built):
    assert {one["model"] for one in built["graph_breaks"]} >= set(BREAKS)
    shared.write("item/model.py", moved := "# two more\n# lines\n" + BREAKS["item"][0])
    shown = shared.ttchop("build", "item/model.py", *QUICK, "--dir", "alone").out
    assert "0 modules exported" in shown
    texts = [(shared.path / "alone" / name).read_text() for name in ("summary.md", "analysis_report.html")]
    for text in (shown, *texts):
        assert "It has 1 graph break." in text and place(moved, "item") in text


def test_the_lazy_front_end_says_what_it_cannot_see(results):
    (note,) = results["lazy_item"]["notes"]
    assert "torch.compile" in note and "--front-end dynamo" in note
