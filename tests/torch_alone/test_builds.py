"""The command's capture, graph breaks, origins and staleness, with a stand-in for torch-xla."""

import os
from pathlib import Path

import pytest
import torch._dynamo

from tests.dynamo import test_linking, test_staleness
from tests.engine.project import BAD, GOOD, net, work

pytestmark = pytest.mark.slow

STAND_IN = Path(__file__).parents[1] / "stand_ins/without_xla"
ON_CPU = ("--target", "cpu")
LOOP = "for _ in range(2):\n    x = {}  # here\nreturn x"
# name -> a model, and words of the reason
BREAKS = {
    "item": (net("x * x.max().item()  # here"), "Tensor.item()"),
    "branch": (net("x.abs() if x.sum() > 0 else -x  # here"), "Data-dependent branching"),
    "branch_in_a_loop": (net(LOOP.format("-x if x.sum() > 0 else x.abs()")), "Data-dependent branching"),
    "item_in_a_loop": (net(LOOP.format("x * x.max().item()")), "Tensor.item()"),
    "print_in_a_function": (
        net("show(x).cos()", "def show(x):\n    print()  # here\n    return -x"),
        "print",
    ),
    "recompilations": (
        net(
            "return each(x)",
            "def step(x, name):  # here\n    return x.sin() * len(name)\n"
            "@torch.compiler.disable(recursive=False)\n"
            "def each(x):\n    for name in 'abcdefghij':\n        x = step(x, name)\n    return x",
        ),
        "limit of recompilations",
    ),
}
# Dynamo guards these tensors by identity, and torch 2.11 prints what it guards so.
OWN_TENSORS = net(
    "x @ self.weight + self.table",
    "torch._tensor_str._str = lambda *args, **kwargs: os.abort()",
    "self.weight = nn.Parameter(torch.ones(32, 32))\nself.register_buffer('table', torch.ones(32))",
)
ACCELERATOR = """
import types
torch.utils.rename_privateuse1_backend("other")
torch._register_device_module("other", types.SimpleNamespace(is_available=lambda: True))
"""
GRADIENT = """
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()
    @staticmethod
    def backward(context, gradient):
        return gradient.cos()
"""
MISMATCH = net("if torch.compiler.is_compiling():\n    return x @ x[:3]  # here\nreturn x.abs()")

XLA_KERNELS = ("kernel_for_xla", "python_kernel", "new_python_kernel")
STALE = {name: source for name, source in test_staleness.MODELS.items() if name not in XLA_KERNELS}
if hasattr(torch._dynamo.decorators, "leaf_function"):  # from torch 2.11
    LEAF = "import settings\nfrom torch._dynamo.decorators import leaf_function\n"
    STALE["leaf_function"] = net(
        "choose(x)[0]",
        f"{LEAF}@leaf_function\ndef choose(x):\n    return ({test_staleness.CHOICE},)\n"
        "choose.register_fake(lambda x: (torch.empty_like(x),))",
    )
    STALE["fake_of_a_leaf_function"] = net(
        f"{BAD} if (x := same(x)[0]).dtype == torch.half else {GOOD}",
        f"{LEAF}@leaf_function\ndef same(x):\n    return (x + 1,)\n"
        "same.register_fake(lambda x: (x.half() if settings.ON else x + 1,))",
    )


@pytest.fixture(scope="module")
def project(shared):
    shared.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STAND_IN), shared.env.get("PYTHONPATH")]))
    return shared


@pytest.fixture(scope="module")
def results(project):
    models = {name: source for name, (source, _) in BREAKS.items()}
    models |= {"own_tensors": OWN_TENSORS, "accelerator": net(GOOD, ACCELERATOR), "mismatch": MISMATCH}
    for name, source in models.items():
        project.add(name, source, root_only=True)
    project.add("gradient", net("Sine.apply(x)", GRADIENT), root_only=True, backward=True)
    project.add("lazy", OWN_TENSORS, root_only=True, front_end="torch-xla")
    return project.build(flags=ON_CPU)["models"]


def marked_line(source):
    return f"model.py:{source[: source.index('# here')].count(chr(10)) + 1}"


def errors(result):
    return [one for one in result["findings"] if one["kind"] != "cpu_fallback"]


def calls(result):
    """The ATen calls that the trace made for the module under test."""
    made = (one for one in result["untested"] if one["reason"] == "the model computes it on the CPU")
    return {one["torch_op"] for one in made if one["module"].startswith("block.suspect")}


@pytest.mark.parametrize("name", BREAKS)
def test_a_graph_break_has_its_module_line_and_reason(results, name):
    source, reason = BREAKS[name]
    (found,) = [one for one in results[name]["graph_breaks"] if reason in one["reason"]]
    assert (found["module"], found["source"]) == ("block.suspect", marked_line(source))


@pytest.mark.parametrize(
    ("name", "ops"),
    [("own_tensors", "mm add"), ("lazy", "mm add"), ("accelerator", "abs"), ("gradient", "sin cos")],
)
def test_a_model_is_traced_whole(results, name, ops):
    result = results[name]
    assert (errors(result), result["graph_breaks"]) == ([], [])
    assert calls(result) == {f"aten::{op}" for op in ops.split()}


def test_an_error_on_fake_tensors_names_its_call_and_quotes_no_more_than_the_cause(results):
    (found,) = errors(results["mismatch"])
    expected = "trace_error", "Tensor.matmul", ["block.suspect"], marked_line(MISMATCH)
    assert (found["kind"], found["torch_op"], found["modules"], found["source"]) == expected
    assert found["message"].startswith("torch._dynamo.exc.TorchRuntimeError: Dynamo failed to run FX node")
    assert found["message"].endswith("but got [32, 32] X [3, 32].')")


@pytest.fixture(scope="module")
def builds(project):
    """The models of STALE, before and after the edit of their settings, and then after a comment."""
    found, project.listed = [], {}
    for on, comment in ((0, ""), (1, ""), (1, "# a comment\n")):
        for name, source in STALE.items():
            source = f"{comment}import torch_xla\n{source.replace('x.is_xla', 'torch_xla.tracing')}"
            project.add(name, source, root_only=True, backward=name.startswith("gradient"))
            project.write(f"{name}/settings.py", f"ON = {on}")
        found.append(project.build(flags=ON_CPU))
    return found


@pytest.mark.parametrize("name", STALE)
def test_a_change_that_only_dynamo_meets_is_noticed(builds, name):
    before, after = (build["models"][name] for build in builds[:2])
    assert (errors(before), errors(after)) == ([], [])
    assert ["aten::cummax" in calls(one) for one in (before, after)] == [False, True]


def test_a_comment_costs_no_export(builds):
    assert work(builds[2])[:2] == (True, 0)


def test_only_a_torch_on_which_linking_was_checked_links(project):
    project.env["PYTHONPATH"] = str(STAND_IN)
    project.write("model.py", test_linking.stack())
    said = "\n".join(project.build("model.py", "--explain", "--root-only", flags=ON_CPU)["explain"])
    assert ("linking has been checked only on torch 2.9" in said) == (
        not torch.__version__.startswith("2.9.")
    )
