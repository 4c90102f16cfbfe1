"""A linked export equals one whole trace, and an edit traces only what it changed.

On an empty store, --recheck makes each export both ways and compares graphs, blame, breaks and untested ops.
"""

import re
import shutil
import textwrap
import zlib
from pathlib import Path

import pytest

from tests.engine.project import BAD, failures

pytestmark = pytest.mark.slow

STACK = """\
import dataclasses
import torch
from torch import nn

F = nn.functional


def work(x):
    for _ in range(12):
        x = (x * {factor}).tanh()
    return x


class Cache:
    def __init__(self):
        self.kept = {{}}

    def update(self, x, index):
        self.kept[index] = x
        return x + 1

{top}

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.weight = nn.Parameter(torch.randn(32))
{init}

    def forward(self, x, cache=None):
{child}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(3)))
{setup}

    def forward(self, x):
{parent}


def load_model():
    return Net()


def get_inputs():
    return torch.randn(1, 2, 32, 32)
"""
CHILD = "return work(x) + self.weight"


def each(line="x = block(x)", before="", result="x"):
    return f"{before}\nfor block in self.blocks:\n{textwrap.indent(line, '    ')}\nreturn {result}"


WITH_CACHE = each("x = block(x, cache)", "cache = Cache()", "x, list(cache.kept.values())")


def stack(child=CHILD, parent=None, init="", setup="", top=""):
    """Three blocks. Each model's have code of their own, so that no two models share a template."""
    bodies = {"child": child, "parent": parent or each(), "init": init, "setup": setup}
    indented = {name: textwrap.indent(text.strip(), " " * 8) for name, text in bodies.items()}
    return STACK.format(factor=zlib.crc32(repr(bodies).encode()) % 997 + 2, top=top, **indented)


FLAG = "class State:\n    scale = 1\n\nSTATE = State()"
SCALED_MEANWHILE = "STATE.scale = 2\nx = cache.update(work(x), self.index)\nSTATE.scale = 1\nreturn x * 3"
POOL = "F.max_pool2d({}, 3, 1, 1)"
# Each with the number of templates that its three calls need.
LINKED = {
    "plain": (stack(), 1),
    "tied": (stack(setup="self.blocks[2].weight = self.blocks[0].weight"), 1),
    "folds_across": (stack("return work(x.transpose(2, 3)).transpose(2, 3)"), 1),
    "shared_ops": (stack("return work(x) + cache.cos()", each("x = block(x, table)", "table = x.abs()")), 1),
    "cache": (stack("return work(cache.update(x * 2, self.index))", WITH_CACHE), 1),
    "global_put_back": (stack(SCALED_MEANWHILE, WITH_CACHE, top=FLAG), 1),
    "index_when_compiling": (
        stack("return work(x) * 2 if torch.compiler.is_compiling() and self.index == 1 else work(x)"),
        3,
    ),
    "dataclass": (
        stack(
            "return Result(work(x), x.exp())",
            each("x = block(x).state"),
            top="@dataclasses.dataclass\nclass Result:\n    state: torch.Tensor\n    spare: torch.Tensor",
        ),
        1,
    ),
    "named_children": (
        stack(
            parent="return self.last(self.rest['a'](self.blocks[0](x)))",
            setup="self.last = Block(7)\nself.rest = nn.ModuleDict({'a': Block(8)})",
        ),
        1,
    ),
    "unused_indices": (stack(f"return {POOL.format('work(x.cos()) + x')} * x"), 1),
    "result_that_parent_drops": (
        stack("values, indices = work(x).sort(-1)\nreturn values, indices", each("x = x + block(x)[0]")),
        1,
    ),
    "composite": (stack("return F.gelu(F.layer_norm(work(x), [32], self.weight))"), 1),
    "literal": (stack("return work(x) + torch.tensor([1.5] * 32, device=x.device)"), 1),
    "dead_code": (stack("x.exp()\nreturn work(x)"), 1),
    "unsupported_op": (stack(f"x = work(x)\nreturn {BAD}"), 1),
    "break_in_parent": (
        stack(parent="a, b, c = self.blocks\nx = a(x)\ntorch._dynamo.graph_break()\nreturn c(b(x))"),
        1,
    ),
    "hook_on_child": (
        stack(setup="for block in self.blocks:\n    block.register_forward_hook(lambda _, given, x: x * 3)"),
        1,
    ),
}
# Each with the reason that --explain gives.
INLINE = {
    "graph_break": (stack("x = work(x)\nreturn x * x.max().item()"), "dynamo stops within it"),
    "appends": (stack("SEEN.append(x)\nreturn work(x)", top="SEEN = []"), "it changes a list"),
    "sets_global": (stack("STATE.scale = 2\nreturn work(x)", top=FLAG), "it sets scale"),
    "cache_reads_global": (
        stack(
            SCALED_MEANWHILE + " * 5",
            WITH_CACHE,
            top=FLAG + "\nCache.update = lambda _, x, index: x * STATE.scale",
        ),
        "may read scale",
    ),
    "reads_parents_change": (
        stack(
            "return work(x) * STATE.scale",
            each(before="STATE.scale = 2"),
            top=FLAG,
        ),
        "it can read something that its parent has changed",
    ),
    "writes_input": (stack("x.add_(1)\nreturn work(x)"), "a tensor that crosses its edge is written to"),
    "writes_buffer": (
        stack("self.count.add_(1)\nreturn work(x)", init="self.register_buffer('count', torch.ones(1))"),
        "it writes to a weight or a buffer",
    ),
    "returns_view": (
        stack("return work(x), x[0]", each("y, view = block(x)\nview.mul_(2)\nx = x + y", "x = x * 2")),
        "it returns a view of an input",
    ),
    "results_share_storage": (
        stack("y = work(x)\nreturn y, y[0]", each("x, view = block(x)\nview.mul_(2)")),
        "its parent writes to a result that is a view",
    ),
    "cuts_rms_norm": (
        stack(
            "h = work(x).to(torch.float32)\nreturn h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)",
            each("x = block.weight * block(x).to(x.dtype)"),
        ),
        "its edge may cut the pattern",
    ),
    "cuts_bmm": (
        stack("y = work(x).view(2, 32, 32)\nreturn torch.bmm(y, y)", each("x = block(x).view(1, 2, 32, 32)")),
        "its edge may cut the pattern",
    ),
    "random": (stack("return work(x) + torch.rand_like(x)"), "it draws random numbers"),
    "parallel_unused_indices": (
        stack(f"return {POOL.format('work(x)')}", "return [block(x) for block in self.blocks]"),
        "XLA's order of its ops is not known",
    ),
    "autocast": (
        stack(parent=each("with torch.autocast(x.device.type, torch.bfloat16):\n    x = block(x)")),
        "its parent has changed one of torch's modes",
    ),
}


def calls(result):
    """(traced, linked)"""
    return result["work"]["calls_traced"], result["work"]["calls_linked"]


def explained(result, name):
    return "\n".join(line for line in result["explain"] if line.startswith(f"{name}: "))


@pytest.fixture(scope="module")
def rechecked(shared):
    for name, (source, _) in (LINKED | INLINE).items():
        shared.add(name, source, root_only=True)
    shared.add("backward", stack(CHILD + " * 2"), backward=True)
    shared.add("whole", stack(CHILD + " * 3"), no_link=True)
    return shared.build("--recheck", "--explain")


def test_no_linked_export_differs_from_its_whole_trace(rechecked):
    assert rechecked["recheck"]["differences"] == []
    assert rechecked["recheck"]["checked"] >= len(LINKED)


@pytest.mark.parametrize("name", LINKED)
def test_a_repeated_child_is_traced_once(rechecked, name):
    assert calls(rechecked["models"][name]) == (1 + LINKED[name][1], 3), explained(rechecked, name)


@pytest.mark.parametrize("name", INLINE)
def test_what_cannot_be_linked_is_traced_inline_and_explained(rechecked, name):
    assert calls(rechecked["models"][name])[1] == 0
    assert re.search(f"blocks.0 .*traced inline: .*{INLINE[name][1]}", explained(rechecked, name))


@pytest.mark.parametrize("name", ["backward", "whole"])
def test_backward_and_no_link_trace_whole(rechecked, name):
    assert calls(rechecked["models"][name]) == (1, 0)


def test_a_linked_child_has_the_blame_and_the_untested_ops_of_each_call(shared, rechecked):
    blocks = [f"blocks.{index}" for index in range(3)]
    assert failures(rechecked["models"]["unsupported_op"]) == [("unsupported", *blocks)]
    assert [one["module"] for one in shared.analysis(name="dead_code")["untested"]] == blocks


# What each edit makes of a model, and the calls that its root then traces and links.
EDITED = stack("return work(cache.update(x * 2, self.index))", WITH_CACHE + ", x * 5", top=FLAG)
EDITS = {
    "child": ("x * 2, self", "x * 3, self", (1, 3)),
    "helper_of_child": (".tanh()", ".cos()", (1, 3)),
    "child_reads_a_global": ("x * 2, self", "x * STATE.scale * 4, self", (1, 3)),
    "child_looks_at_its_index": (
        "x * 2, self",
        "x * (self.index + 5 if torch.compiler.is_compiling() else 7), self",
        (3, 3),
    ),
    "parent": ("x * 5", "x * 6", (1, 3)),
    "cache": ("x + 1", "x + 2", (2, 3)),
    "interface": ("return work(cache.update(x * 2, self.index))", "return work(x)", (2, 3)),
    "comment": ("F = nn", "# a comment\nF = nn", (0, 0)),
}


def test_an_edit_traces_what_it_changed_and_gives_the_graph_of_a_whole_trace(project):
    sources = {
        name: re.sub(r"x \* \d+\)\.tanh", f"x * {n + 2}).tanh", EDITED) for n, name in enumerate(EDITS)
    }
    for name, source in sources.items():
        project.add(name, source, root_only=True)
    project.build(code=0)
    for name, (old, new, _) in EDITS.items():
        assert old in sources[name]
        project.write(f"{name}/model.py", sources[name].replace(old, new))
    warm = project.build("--explain", code=0)
    for name, (*_, expected) in EDITS.items():
        assert calls(warm["models"][name]) == expected, explained(warm, name)
    assert "from its stored skeleton" in explained(warm, "child")
    assert "it was read again because of blocks.0" in explained(warm, "interface")

    def graphs():
        return {
            name: [one.read_text() for one in (project.path / "ttchop-out" / name).rglob("shlo_*.mlir")]
            for name in EDITS
        }

    linked = graphs()
    assert project.build("child", "--recheck", code=0)["recheck"]["differences"] == []
    project.build("--no-link", code=0)
    assert all(linked.values()) and linked == graphs()


TOO_MANY_GRAPHS = {("opt", "static")}


def assert_linked_as_whole(project, variants):
    """Builds each (architecture, cache, whether it gives its hidden states), with its layers linked."""
    (project.path / "all").mkdir()
    shutil.copy(Path(__file__).with_name("architectures.py"), project.path / "all/model.py")
    tables = (
        f"[models.m{n}]\nargs = {{name = '{name}', cache = '{cache}', hidden_states = {str(states).lower()}}}"
        for n, (name, cache, states) in enumerate(variants)
    )
    project.write(
        "ttchop.toml", "\n".join(f"{one}\nmodel = 'all/model.py'\nroot_only = true" for one in tables)
    )
    result = project.build("--recheck", "--explain", code=(0, 1))
    assert result["recheck"]["differences"] == []
    models = zip(variants, result["models"].values(), strict=True)
    assert {variant[:2] for variant, model in models if calls(model)[1] < 3} <= TOO_MANY_GRAPHS


def test_transformers_layers_are_linked_with_each_kind_of_cache(project):
    assert_linked_as_whole(
        project, [("llama", "none", True), ("gemma3_text", "static", False), ("mistral", "dynamic", False)]
    )


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
def test_each_architecture_is_linked_in_both_phases(project, cache):
    from tests.dynamo.architectures import CAUSAL, OTHERS

    assert_linked_as_whole(
        project, [(name, cache, False) for name in (CAUSAL | OTHERS if cache == "none" else CAUSAL)]
    )
