"""A change of the peak of DRAM: which part, and which modules."""

import pytest
from msgspec.structs import replace

from tests.report import records
from tests.runs.samples import net
from ttchop.diff import compare, markdown, terminal
from ttchop.diff.json import as_json
from ttchop.records.memory import Memory, MemoryUse
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.run import ModuleGraph
from ttchop.records.verdict import WHOLE_GRAPH, Program, Test, Verdict
from ttchop.report.memory import module_rows
from ttchop.runs.opened import OpenRun

KIB = 1024


def stack(layers, cache=KIB, head=KIB, counted=ROOT):
    """An analysis of numbered layers and a head, whose account is that of the module `counted`."""
    classes = {"layers": "List"} | {f"layers.{n}": "Layer" for n in range(layers)} | {"head": "Head"}
    classes |= {f"layers.{n}.attention": "Attention" for n in range(layers)}
    analysis = net(dict(sorted(classes.items())))
    leaves = {f"layers.{n}.attention": MemoryUse(4 * KIB, cache, KIB) for n in range(layers)}
    leaves["head"] = MemoryUse(2 * KIB, 0, head)
    uses = {}
    for path in (ROOT, *classes):
        within = [use for leaf, use in leaves.items() if is_within(leaf, path)]
        most = max(use.activations_bytes for use in within)
        uses[path] = replace(sum(within, MemoryUse()), activations_bytes=most)
    sizes = {"weights_bytes": uses[ROOT].weights_bytes, "peak_bytes": uses[ROOT].total}
    memory = Memory(dram_bytes=2**30, usable_bytes=2**30, bfloat16_bytes=0, op_bytes=0, **sizes)
    test = Test(Program("text", WHOLE_GRAPH, (), ()), Verdict(stage="ran", evidence="ran", memory=memory))
    graphs = (ModuleGraph(text="text", test="whole", ops=()),)
    units = [replace(one, graphs=graphs) if one.occurrences == (counted,) else one for one in analysis.units]
    modules = [replace(one, container=one.path == "layers") for one in analysis.modules]
    return replace(
        analysis, modules=tuple(modules), units=tuple(units), tests={"whole": test}, memory_use=uses
    )


def diff(old, new):
    return compare(*(OpenRun(records.run_of(side), lambda _: None) for side in (old, new)))


def growths(old, new):
    (change,) = as_json(diff(old, new))["memory"]
    return [
        (one["module"], one["part"].removesuffix("_bytes"), one["bytes"] / KIB) for one in change["modules"]
    ]


def test_the_part_and_the_innermost_modules_are_named_and_nothing_regressed():
    found = diff(stack(80), stack(80, cache=2 * KIB, head=9 * KIB))
    text = terminal.render(found)
    assert text.split("Peak memory changed (1 model)\n")[1].splitlines()[:6] == [
        "  peak of DRAM: 403.0 KiB → 491.0 KiB (+88.0 KiB)",
        "    in     full_model",
        "    part   KV cache: 80.0 KiB → 160.0 KiB (+80.0 KiB)",
        "    part   activations: 1.0 KiB → 9.0 KiB (+8.0 KiB)",
        "    grew   layers.*.attention ×80: KV cache +80.0 KiB",
        "    grew   head: activations +8.0 KiB",
    ]
    assert "No regressions. 88.0 KiB more memory at the peak." in text
    assert "layers.*.attention ×80: KV cache +80.0 KiB" in markdown.render(found)
    assert found.exit_code == 0


@pytest.mark.parametrize(("old", "new", "sign"), [(2, 3, 1), (3, 2, -1)])
def test_a_layer_that_comes_or_goes_counts_as_a_whole(old, new, sign):
    assert growths(stack(old), stack(new)) == [
        ("layers.2", "weights", 4 * sign),
        ("layers.2", "cache", sign),
        ("layers.2", "activations", sign),
    ]


def test_a_run_without_the_parts_gives_the_totals_alone():
    (change,) = as_json(diff(replace(stack(2), memory_use={}), stack(3)))["memory"]
    assert (change["old"]["cache_bytes"], change["new"]["cache_bytes"]) == (None, 3 * KIB)
    assert not change["modules"]


@pytest.mark.parametrize("new", [stack(2), stack(3, counted="head"), net({"head": "Head"})])
def test_nothing_is_said_of_the_same_peak_or_of_accounts_of_different_graphs(new):
    assert as_json(diff(stack(2), new))["memory"] == []


def test_the_table_has_one_row_for_all_layers_and_keeps_the_largest():
    rows = module_rows(stack(80), ROOT, 3)
    assert [(row.label, row.depth, row.use) for row in rows[1:]] == [
        ("layers.* ×80", 1, MemoryUse(320 * KIB, 80 * KIB, KIB)),
        ("layers.*.attention ×80", 2, MemoryUse(320 * KIB, 80 * KIB, KIB)),
    ]
