"""Graphs that fit the chip one by one must fit it together."""

import pytest
from msgspec.structs import replace

from tests.engine.project import module
from tests.engine.scripted import NO_MEMORY, REFUSED, found, statuses
from tests.workspace import QUICK
from ttchop.frontends.worker.trace.identities import Identities
from ttchop.ir.worker.graph import Value
from ttchop.records.memory import Held, Memory
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.runs.memory import model_memory

TOO_LARGE = ("out_of_memory", WHOLE_GRAPH, "full_model")


def counted(job, peak=70):
    """A pass in which the first argument holds 60 of the chip's 100 bytes."""
    held = (Held(60, 30, 60), *[Held()] * (len(job.program.inputs) - 1))
    sizes = {"weights_bytes": 60, "peak_bytes": peak, "bfloat16_bytes": 35, "op_bytes": 9}
    memory = Memory(dram_bytes=110, usable_bytes=100, arguments=held, **sizes)
    if job.depth == "compile":
        return Verdict(stage="compiled", evidence="compiled", memory=memory)
    return Verdict(stage="ran", evidence="fits", memory=memory)


@pytest.fixture
def two_graphs(script_of):
    """Returns a model whose root has two graphs, which take these tensors first, and the graphs."""

    def made(*firsts):
        script = script_of("fallback")
        script.rules = [counted]
        key = script.recorded.capture.calls[0].key
        root = script.recorded.exports[key]
        graphs = tuple(
            replace(graph, tensors=(first, *[None] * (len(graph.program.inputs) - 1)))
            for graph, first in zip(root.export.graphs, firsts, strict=True)
        )
        # Each child keeps one graph, so that only the root's can be too large together.
        exports = {
            name: replace(
                one, export=replace(one.export, graphs=graphs if one is root else one.export.graphs[:1])
            )
            for name, one in script.recorded.exports.items()
        }
        script.recorded = replace(script.recorded, exports=exports)
        return script, graphs

    return made


def failures(analysis):
    return [one for one, finding in zip(found(analysis), analysis.findings, strict=True) if finding.fails]


@pytest.mark.parametrize("depth", ["compile", "fit"])
def test_weights_that_do_not_fit_together_fail_the_root(two_graphs, depth):
    script, _ = two_graphs(0, 1)
    analysis = script.build(depth=depth, allow_fallback=True)
    assert (failures(analysis), statuses(analysis)["full_model"][0]) == ([TOO_LARGE], "failed")
    assert "in 2 graphs that fit one by one" in analysis.findings[0].message
    assert [text.partition(",")[0] for _, text in script.told] == ["out_of_memory: the whole graph"]
    memory = model_memory(analysis).memory
    assert (memory.weights_bytes, memory.peak_bytes) == (120, 130)
    assert not [module for module in analysis.modules if module.status == "skipped"]


def test_a_weight_that_both_graphs_take_counts_once(two_graphs):
    analysis = two_graphs(3, 3)[0].build(depth="fit", allow_fallback=True)
    shown = model_memory(analysis)
    assert (analysis.passed, shown.whole, shown.memory.weights_bytes, shown.memory.graphs) == (
        True,
        True,
        60,
        2,
    )


def test_it_covers_no_other_failure_of_the_fullest_graph(two_graphs):
    script, graphs = two_graphs(0, 1)
    broken = replace(REFUSED, stage="compiled", kind="runtime_error")
    script.rules.insert(
        0, lambda job: job.program == graphs[1].program and replace(broken, memory=counted(job).memory)
    )
    kinds = {kind for kind, *_ in failures(script.build(depth="fit", allow_fallback=True, shrink_budget=0))}
    assert kinds == {"runtime_error", "out_of_memory"}


def test_a_card_is_given_what_its_mock_found_too_large_and_its_pass_stands(tree):
    def rule(job):
        verdict = counted(job, peak=101)
        return (
            replace(NO_MEMORY, memory=verdict.memory)
            if job.depth == "fit"
            else replace(verdict, evidence="matched")
        )

    tree.rules = [rule]
    analysis = tree.build(target="device")
    assert (analysis.passed, analysis.evidence) == (True, "matched")
    assert any(note.startswith("The card ran a program that ttchop counts") for note in analysis.notes)


def test_a_tensor_that_was_written_to_keeps_its_number_after_a_graph_break():
    def arguments(*pairs):
        return [Value(its_type, placeholder=number) for its_type, number in pairs]

    identities = Identities(own=3, written={1})
    assert identities.of(arguments(("x", 0), ("cache", 1), ("moved", None))) == (0, 1, None)
    assert identities.of(arguments(("x", 3), ("cache", 4), ("cache", 5), ("w", 2))) == (None, 1, None, 2)


LAYERS = "nn.Sequential(*[nn.Linear(16384, 16384, bias=False, device='meta') for _ in range(20)])"  # 20 GiB
BREAK = "torch._dynamo.graph_break()"
# Each model's `__init__` and `forward`, and its weights in GiB.
MODELS = {
    "apart": (f"self.a, self.b = {LAYERS}, {LAYERS}", f"x = self.a(x); {BREAK}; return self.b(x)", 40),
    "twice": (f"self.a = {LAYERS}", f"x = self.a(x); {BREAK}; return self.a(x.relu())", 20),
    "tied": (
        f"self.a, self.b = {LAYERS}, {LAYERS}\nfor a, b in zip(self.a, self.b): b.weight = a.weight",
        f"x = self.a(x); {BREAK}; return self.b(x.relu())",
        20,
    ),
}


@pytest.mark.slow
def test_through_the_command_only_weights_that_differ_add_up(project):
    for name, (init, forward, _) in MODELS.items():
        project.write(f"{name}.py", module(f"x: {forward}", init, inputs="torch.randn(1, 16384)"))
    project.write("ttchop.toml", "".join(f'[models.{name}]\nmodel = "{name}.py"\n' for name in MODELS))
    done = project.ttchop("build", *QUICK, "--root-only", "--junit", "junit.xml", "--json", code=1)
    models = done.json()["models"]
    for name, (_, _, weights) in MODELS.items():
        memory = models[name]["memory"]
        assert (memory["weights_bytes"], memory["graphs"], memory["whole"]) == (weights * 2**30, 2, True)
        assert models[name]["modules"]["full_model"] == ("failed" if name == "apart" else "success")
    (finding,) = models["apart"]["findings"]
    assert (finding["kind"], finding["advice"]["owner"]) == ("out_of_memory", "model")
    assert "in 2 graphs that fit one by one" in (project.path / "junit.xml").read_text()
