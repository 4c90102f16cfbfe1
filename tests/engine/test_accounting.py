"""Each op that a model computes is tested, is a fallback or is listed as untested."""

import sys

import pytest

from tests.engine.project import BAD, GOOD, failures, module, net
from tests.workspace import QUICK

pytestmark = pytest.mark.slow

BUFFER = "self.register_buffer('state', torch.zeros(32, 32))"
ONCE = f"if {{}}:\n    return {BAD}\nreturn {GOOD}"
KEEPER = "def keeper():\n    held = []\n    return lambda value: held.append(value)\nkeep = keeper()"
THREAD = """
import threading
def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()
"""
OWN_CALL = f"""
class Wrapped(nn.Linear):
    def __call__(self, x):
        x = super().__call__(x)
        return {BAD}
class Derived(Wrapped):
    def __call__(self, x):
        return -super().__call__(x)
class NoForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()
    def __call__(self, x):
        return self.act({BAD})
"""


def keeps(statement, top="", init="pass", load="pass"):
    return net(f"{statement}\nreturn {GOOD}", top, init, load)


# In each, `block.suspect` makes the bad op.
HIDDEN = {
    "data_copy": keeps(f"self.state.data.copy_({BAD})", init=BUFFER),
    "data_set": keeps(f"self.state.data = {BAD}", init=BUFFER),
    "data_slice": keeps(f"self.state.data[:4] += {BAD}[:4]", init=BUFFER),
    "global": keeps(f"global LAST\nLAST = {BAD}"),
    "class_attribute": keeps(f"type(self).last = {BAD}.T"),
    "closure": keeps(f"keep({BAD})", KEEPER),
    "cycle": keeps(f"BOX.ring = [{BAD}]\nBOX.ring.append(BOX.ring)", "class Box: pass\nBOX = Box()"),
    "queue": keeps(f"QUEUE.put({BAD})", "import queue\nQUEUE = queue.SimpleQueue()"),
    "thread": keeps(f"in_a_thread(lambda: keep({BAD}))", f"{KEEPER}\n{THREAD}"),
    "hook_dictionary": net(
        GOOD, "SEEN = {}", f"self.register_forward_hook(lambda m, given, x: SEEN.update(last={BAD}))"
    ),
    "global_cache": net(
        f"if x.shape not in TABLES:\n    TABLES[x.shape] = {BAD}\nreturn x + TABLES[x.shape]", "TABLES = {}"
    ),
    "lru_cache": net(
        "WHERE.append(x.device)\nreturn x + table(32).to(x.device)",
        "from functools import cache\nWHERE = []\n"
        "@cache\ndef table(n):\n    return torch.arange(n, device=WHERE[-1]).float().cummax(-1).values",
    ),
    "counter": net(ONCE.format("next(CALLS) == 0"), "import itertools\nCALLS = itertools.count()"),
    "generator": net(ONCE.format("next(self.first, False)"), init="self.first = (True for _ in 'x')"),
    "default_argument": net(ONCE.format("seen.append(1) or len(seen) == 1")).replace(
        "(self, x):", "(self, x, seen=[]):", 1
    ),
    "random_state": net(ONCE.format("DICE.random() > 0.8"), "import random\nDICE = random.Random(0)"),
    "position_in_a_file": net(ONCE.format("STREAM.read(6) == b'import'"), "STREAM = open(__file__, 'rb')"),
    "set_by_the_caller": net(ONCE.format("NOW"), "NOW = []").replace(
        "return self.suspect(self.before(x))",
        "NOW.append(1)\n        x = self.suspect(self.before(x))\n        NOW.clear()\n        return x",
    ),
    "compile_method": net(BAD, load="model.compile()"),
    "compiled_children": net(BAD, load="model.block.compile()\nmodel.block.suspect.compile()"),
    "inference_mode": net(
        BAD, load="model.block.before = nn.Tanh()\nmodel.forward = torch.inference_mode()(model.forward)"
    ),
}
ELSEWHERE = {
    "wrapped_child": (net(BAD, load="model.block = torch.compile(model.block)"), "block._orig_mod.suspect"),
    "own_call": (module("x: self.layer(x)", "self.layer = Wrapped(32, 32)", top=OWN_CALL), "layer"),
    "inherited_call": (module("x: self.layer(x)", "self.layer = Derived(32, 32)", top=OWN_CALL), "layer"),
    "roots_own_call": (module("x: x", top=OWN_CALL, load="return Wrapped(32, 32)"), "full_model"),
    "no_forward": (module("x: x", top=OWN_CALL, load="return NoForward()"), "full_model"),
}
DEAD = {
    "unused": keeps(BAD),
    "unused_in_a_thread": keeps(f"in_a_thread(lambda: {BAD})", THREAD),
    "only_its_shape": net(f"x + torch.zeros_like({BAD})"),
}
UNTESTED = {
    "on_the_host": (net("x.cpu().cummax(-1).values.to(x.device)"), "the model computes it on the CPU"),
    "cpu_branch": (net(ONCE.format("x.is_cpu")), "only the run on the CPU makes this call"),
    "cpu_branch_in_a_line": (
        net(f"{BAD} if x.is_cpu else {GOOD}"),
        "only the run on the CPU makes this call",
    ),
}
# Every call of these is in a graph.
WHOLLY_TESTED = {
    "shared_layer": module(
        "x: self.layers(x)", "self.layers = nn.Sequential(*[nn.Linear(32, 32), nn.Tanh()] * 3)"
    ),
    "shared_block": module(
        "x: self.second(self.first(x))",
        "self.first = self.second = nn.Sequential(nn.Linear(32, 32), nn.GELU())",
    ),
    "captured_item": net("x.tanh() * x.sum().item()", "torch._dynamo.config.capture_scalar_outputs = True"),
    "around_a_break": net("(x.tanh() * x.sum().item()).sin() + sum(row.cos() for row in x[:2])"),
}
LAYERS = f"""
class Layer(nn.Module):
    def __init__(self, index, on=False):
        super().__init__()
        self.index, self.on = index, on
    def forward(self, x, seen):
        seen.append(self.index)
        return {BAD} if x.is_xla and self.on else {GOOD}
"""
THROUGH = "x:\n for layer in self.layers: x = layer(x, [])\n return x"
ONE_DIFFERS = module(THROUGH, "self.layers = nn.ModuleList(Layer(n, n == 2) for n in range(4))", top=LAYERS)
GROWING = "x:\n steps = [x]\n for _ in range(300): steps.append(self.step(steps))\n return steps[-1]"
STEP = "class Step(nn.Module):\n    def forward(self, steps):\n        return steps[-1].tanh()"
READS = "x:\n for _ in range(99):\n  x = x + 1\n  if x.sum().item() >= 40 * x.numel(): break\n return x"
OTHERS = {
    "by_index": (
        module(THROUGH, "self.layers = nn.ModuleList(map(Layer, range(20)))", top=LAYERS),
        {"all_modules": True},
    ),
    "one_differs": (ONE_DIFFERS, {}),
    "one_differs_alone": (ONE_DIFFERS, {"module": "layers"}),
    "unused_child": (module("x:\n self.act(x)\n return -x", "self.act = nn.Tanh()"), {}),
    "untested_root": (module("x:\n self.act(x)\n return x", "self.act = nn.Tanh()"), {"all_modules": True}),
    "cache_alone": (HIDDEN["global_cache"], {"module": "block.suspect"}),
    "cache_backward": (HIDDEN["global_cache"].replace(BAD, "x.sin()"), {"backward": True}),
    "failed_export": (net(f"x = {BAD}\nassert x.is_cpu\nreturn x.sin()"), {}),
    "not_repeatable": (
        net(BAD, "PID = os.getpid()").replace(
            "self.block(self.stem(x))", "self.block(self.stem(x) if os.getpid() == PID else x)"
        ),
        {},
    ),
    "deep_state": (
        net(GOOD, init="self.chain = ()\nfor n in range(3000): self.chain = ([n], self.chain)"),
        {},
    ),
    "growing_list": (module(GROWING, "self.step = Step()", top=STEP), {}),
    "host_reads": (module(READS, inputs="torch.zeros(32, 32)"), {}),
}
# Dynamo refuses the first two, and passes over the `__call__` of the others.
LAZY = {"data_set", "cycle", "own_call", "inherited_call", "roots_own_call"}


@pytest.fixture(scope="module")
def built(shared):
    sources = HIDDEN | DEAD | WHOLLY_TESTED
    sources |= {name: source for name, (source, _) in (ELSEWHERE | UNTESTED).items()}
    for name, source in sources.items():
        shared.add(name, source, front_end="torch-xla" if name in LAZY else "dynamo")
    shared.add("own_call_passed_over", sources["own_call"])
    for name, (source, options) in OTHERS.items():
        shared.add(name, source, **options)
    return shared.build(code=2)


@pytest.fixture
def results(built):
    return built["models"]


def untested(result):
    return [(one["module"], one["torch_op"], one["reason"]) for one in result["untested"]]


@pytest.mark.parametrize("name", HIDDEN)
def test_neither_where_a_result_is_kept_nor_the_first_pass_hides_an_op(shared, results, name):
    assert failures(results[name]) == [("unsupported", "block.suspect")]
    assert "aten::cummax" not in [one["torch_op"] for one in results[name]["untested"]]
    (own,) = [one for one in shared.analysis(name=name)["units"] if one["class_name"] == "Suspect"]
    assert "stablehlo.reduce_window" in [op["op"] for graph in own["graphs"] for op in graph["ops"]]


@pytest.mark.parametrize("name", ELSEWHERE)
def test_a_call_begins_at_its_classs_own_call(results, name):
    assert failures(results[name]) == [("unsupported", ELSEWHERE[name][1])]
    assert results[name]["modules"]["full_model"] == "failed"


def test_a_call_that_dynamo_passes_over_is_listed(results):
    expected = "layer", "aten::cummax", "only the run on the CPU makes this call"
    assert untested(results["own_call_passed_over"]) == [expected]


@pytest.mark.parametrize("name", UNTESTED)
def test_an_op_in_no_graph_is_listed_with_its_line(results, name):
    source, reason = UNTESTED[name]
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "cummax" in text)
    expected = {"module": "block.suspect", "torch_op": "aten::cummax", "source": f"model.py:{line}"}
    assert (results[name]["passed"], results[name]["untested"]) == (True, [expected | {"reason": reason}])


def test_every_report_shows_what_is_untested(shared, built):
    assert {one["model"] for one in built["untested"]} >= set(UNTESTED)
    shown = shared.ttchop("build", "cpu_branch/model.py", *QUICK, "--dir", "alone").out
    texts = [(shared.path / "alone" / name).read_text() for name in ("summary.md", "analysis_report.html")]
    for text in (shown, *texts):
        assert "1 op was not tested." in text and "only the run on the CPU makes this call" in text


@pytest.mark.parametrize("name", DEAD)
def test_dead_code_is_in_the_page_alone(shared, results, name):
    assert (results[name]["passed"], results[name]["untested"]) == (True, [])
    folder = shared.path / "ttchop-out" / name
    assert "aten::cummax" not in (folder / "summary.md").read_text()
    assert "aten::cummax" in (folder / "analysis_report.html").read_text().partition('id="dead-code"')[2]


@pytest.mark.parametrize("name", WHOLLY_TESTED)
def test_a_tested_op_is_not_listed(shared, results, name):
    assert results[name]["passed"] and "untested" not in shared.analysis(name=name)


def test_a_module_with_no_tested_op_inherits_no_success(results):
    assert results["unused_child"]["modules"] == {"full_model": "success", "act": "skipped"}


def test_a_model_whose_root_was_not_tested_does_not_pass(results):
    assert not results["untested_root"]["passed"]
    assert "there was nothing to test" in results["untested_root"]["error"]


def test_the_ops_around_a_failed_export_are_untested(results):
    assert failures(results["failed_export"]) == [("trace_error", "block.suspect")]
    assert untested(results["failed_export"]) == [
        ("block.suspect", op, "the export of its module failed") for op in ("aten::cummax", "aten::sin")
    ]


def test_a_module_that_a_second_pass_does_not_reach_takes_no_finding_away(results):
    assert failures(results["not_repeatable"]) == [("unsupported", "block.suspect")]
    assert results["not_repeatable"]["modules"]["stem"] == "skipped"


def test_a_module_alone_and_a_backward_trace_find_caches_empty_too(shared, results):
    assert failures(results["cache_alone"]) == [("unsupported", "block.suspect")]
    graphs = shared.analysis(name="cache_backward")["units"][0]["graphs"]
    assert "stablehlo.cosine" in [op["op"] for one in graphs if one.get("backward") for op in one["ops"]]


def test_layers_that_differ_in_an_index_merge(shared, results):
    work = results["by_index"]["work"]
    assert (results["by_index"]["passed"], work["modules_exported"] + work["modules_reused"]) == (True, 2)
    assert [len(one["occurrences"]) for one in shared.analysis(name="by_index")["units"]] == [1, 1, 20]


@pytest.mark.parametrize("name", ["one_differs", "one_differs_alone"])
def test_a_layer_that_differs_only_on_the_device_does_not_merge(shared, results, name):
    assert failures(results[name]) == [("unsupported", "layers.2")]
    layers = [one for one in shared.analysis(name=name)["units"] if one["class_name"] == "Layer"]
    assert [(one["occurrences"], one["status"]) for one in layers] == [
        (["layers.0", "layers.1", "layers.3"], "success"),
        (["layers.2"], "failed"),
    ]


def test_attributes_may_be_nested_to_any_depth(results):
    assert results["deep_state"]["passed"]


def test_calls_on_a_growing_list_soon_share_a_key(shared, results):
    assert results["growing_list"]["passed"]
    assert sum(one["class_name"] == "Step" for one in shared.analysis(name="growing_list")["units"]) == 65


def test_host_reads_in_a_loop_have_their_values_and_soon_give_one_graph(shared, results):
    graphs = shared.analysis(name="host_reads")["units"][0]["graphs"]
    assert results["host_reads"]["passed"]
    assert (len(graphs), len({one["text"] for one in graphs[9:]})) == (40, 1)


CACHE = """
class Cache:
    def __init__(self, keys, values):
        self.layers = [{"keys": keys, "values": values}]
"""


@pytest.mark.parametrize(("on_device", "kinds"), [("x.cos()", []), ("-x.cos()", ["mismatch"])])
def test_the_tensors_in_a_returned_cache_are_compared(project, on_device, kinds):
    project.write(
        "model.py", module(f"x: (x + 1, Cache(x.sin(), {on_device} if x.is_xla else x.cos()))", top=CACHE)
    )
    result = project.build("model.py", "--target=cpu", flags=(), code=len(kinds))
    assert [one["kind"] for one in result["findings"]] == kinds


def test_no_counter_or_generator_causes_a_mismatch(project):
    top = "import itertools, random, numpy\nSTEPS = itertools.count(1)\nDICE = numpy.random.default_rng(1)"
    noise = "torch.randn(32, generator=self.noise).to(x.device)"
    body = f"x * next(STEPS) * float(DICE.random()) * random.random() + {noise} + torch.rand(32).to(x.device)"
    source = net(body, top, "self.noise = torch.Generator().manual_seed(3)")
    project.write(
        "model.py", source.replace("self.stem(x))", "self.stem(x * random.random() * next(STEPS)))")
    )
    lazy = "--front-end=torch-xla"  # torch.compile would draw the random numbers on the device
    result = project.build("model.py", "--target=cpu", "--all-modules", lazy, flags=(), code=0)
    assert (result["evidence"], result["findings"]) == ("export_matched", [])


BACKEND = "ttchop.frontends.dynamo.worker.backend"
FAULTS = {
    "host_memory": ("torch.empty(2**50)", "this machine failed"),
    "full_disk": ("open('/dev/full', 'wb', buffering=0).write(b'x')", "this machine failed"),
    "own_error": ("sys.modules[TRACER].aten_call = None", "a fault in ttchop itself"),
    "own_error_caught": (
        "sys.modules[TRACER].computes = None\n    with suppress(Exception): x.sin()\n    return x",
        "a fault in ttchop itself",
    ),
}


def test_a_fault_of_the_machine_or_of_ttchop_is_no_verdict_and_is_not_stored(project):
    top = "import sys\nfrom contextlib import suppress\nTRACER = 'ttchop.frontends.worker.trace.tracer'"
    for name, (fault, _) in FAULTS.items():
        project.add(name, net(f"if x.is_xla:\n    {fault}\nreturn {GOOD}", top), front_end="torch-xla")
    project.add("backend", net(GOOD, f"{top}\nsys.modules['{BACKEND}'].insert_composites = None"))
    for _ in range(2):
        for name, result in project.build(code=3)["models"].items():
            assert (result["findings"], result["work"]["modules_reused"]) == ([], 0)
            assert FAULTS.get(name, FAULTS["own_error"])[1] in result["error"]


HELD_BY_AUTOGRAD = """
import torch
from ttchop.frontends.worker.capture.aten_log import AtenLog
from ttchop.frontends.worker.trace.account import CallAccount
account, log, leaf = CallAccount(), AtenLog(None, None), torch.ones(2, device="xla")
for find in (lambda: account._alive()[0], lambda: log.tensors[-1]()):
    leaf.grad = leaf + 1
    account.add_call(1, leaf.grad, computing=False)
    log.number(leaf.grad)
    found = find()
    leaf.grad = None
    print(found.dtype)
    del found
"""


def test_a_tensor_that_only_torch_still_held_stays_whole_once_it_is_found(shared):
    assert shared.run(sys.executable, "-c", HELD_BY_AUTOGRAD).out.split() == ["torch.float32"] * 2
