"""The caches of builds, exports and verdicts, on recorded captures. Work is (captured, exported, tested)."""

import pytest
from msgspec.structs import replace

from tests.engine.scripted import REFUSED, alone, found, holding
from ttchop.engine.caches import keys
from ttchop.engine.context.settings import Settings
from ttchop.errors import ToolError
from ttchop.frontends.messages import Exported
from ttchop.own_code import covered_modules
from ttchop.records.export import Export, ExportError
from ttchop.records.job import Result
from ttchop.records.options import Options
from ttchop.records.verdict import Verdict

COLD, NOTHING, CAPTURE_ONLY = (True, 1, 7), (False, 0, 0), (True, 0, 0)
HUNG = Result(verdict=Verdict(stage="compiled", kind="timeout", message="no answer"), reusable=False)


@pytest.fixture
def built(tree):
    tree.first = tree.build()
    assert (tree.work, tree.state.causes) == (COLD, ["the store holds no finished build of this model"])
    return tree


def test_no_change_reuses_the_whole_build(built):
    assert built.build() == built.first
    assert (built.work, built.state.causes) == (NOTHING, [])
    assert (built.state.work.modules_reused, built.state.work.ops_reused) == (1, 7)


def test_an_edit_that_changes_no_module_key_costs_one_capture(built):
    built.edit()
    built.build()
    assert (built.work, built.state.causes) == (CAPTURE_ONLY, ["file model.py changed"])
    built.build()
    assert built.work == NOTHING


def test_a_changed_module_key_costs_its_export_alone(tree):
    tree.build(all_modules=True)
    tree.edit("full_model", "stem")
    tree.build(all_modules=True)
    assert (tree.exported, tree.jobs) == (["full_model", "stem"], [])


def test_an_export_that_the_worker_finds_stale_is_made_again(built):
    built.edit()
    built.stale = {"full_model": "global model.SCALE changed"}
    built.build()
    assert (built.work, built.state.causes) == (
        (True, 1, 0),
        ["file model.py changed", "global model.SCALE changed"],
    )


@pytest.mark.parametrize(
    ("options", "work", "cause"),
    [
        ({"dtype": "bfloat16"}, (True, 1, 0), "option dtype changed: None -> bfloat16"),
        ({"depth": "compile"}, (True, 0, 7), "option depth changed: run -> compile"),
        ({"compile_options": {"a": "b"}}, (True, 0, 7), "option compile_options changed: [] -> [('a', 'b')]"),
        ({"target": "sim"}, (True, 0, 7), "option target changed: mock -> sim"),
        ({"timeout": 5.0}, CAPTURE_ONLY, "option timeout changed: None -> 5.0"),
        ({"pcc": 0.5}, CAPTURE_ONLY, "option pcc changed: 0.99 -> 0.5"),  # the mock compares no numbers
    ],
)
def test_an_option_costs_only_the_steps_that_it_shapes(built, options, work, cause):
    built.build(**options)
    assert (built.work, built.state.causes) == (work, [cause])
    built.build()
    assert built.work == NOTHING


def test_a_tolerance_counts_where_numbers_are_compared(tree):
    tree.build(target="device")
    tree.build(target="device", pcc=0.5)
    assert tree.work == (True, 0, 7)


def test_the_worker_gets_no_option_that_is_not_in_the_module_key(tree):
    tree.build(dtype="bfloat16", pcc=0.5, all_modules=True)
    assert tree.request.spec.options == Options(dtype="bfloat16")


def test_another_plugin_tests_again_and_exports_nothing(built):
    built.plugin = "second"
    built.build()
    assert (built.work, built.state.causes) == ((True, 0, 7), ["toolchain plugin changed: first -> second"])


@pytest.mark.parametrize(
    ("module", "work"),
    [
        ("ttchop.deps.worker.recorder", (True, 1, 0)),
        ("ttchop.frontends.worker.trace.tracer", (True, 1, 0)),
        ("ttchop.pools.retry", (True, 0, 7)),
        ("ttchop.targets.mock", (True, 0, 7)),
        ("ttchop.targets.worker.numbers", (True, 0, 7)),
        ("ttchop.ir.worker.split", COLD),
        ("ttchop.engine.results.statuses", CAPTURE_ONLY),
        ("ttchop.report.terminal", NOTHING),
        ("ttchop.cli.flags", NOTHING),
    ],
)
def test_an_edit_to_ttchop_costs_the_steps_that_run_it(built, monkeypatch, module, work):
    def code_digest(modules, store, real=keys.code_digest):
        return real(modules, store) + ("edited" if module in covered_modules(modules) else "")

    monkeypatch.setattr(keys, "code_digest", code_digest)
    built.build()
    assert (built.work, built.state.causes) == (
        work,
        [] if work == NOTHING else ["ttchop's own code changed"],
    )


def test_a_variable_is_named_and_its_value_is_not(built, monkeypatch):
    monkeypatch.setenv("XLA_SOMETHING", "secret")
    built.build()
    assert built.state.causes == ["variable XLA_SOMETHING is now set"]


def test_no_cache_neither_reads_nor_writes(tree):
    for settings in (Settings(use_cache=False), Settings(), Settings(use_cache=False)):
        tree.build(settings)
        assert tree.work == COLD


def test_a_verdict_that_is_not_reusable_is_tested_each_time(tree):
    tree.rules = [alone("sine", HUNG)]
    tree.build()
    tree.build()
    assert (tree.work, tree.jobs[0].program.op) == ((True, 0, 1), "stablehlo.sine")


def test_an_export_whose_reads_are_unknown_is_made_each_time(tree):
    crashed = Exported(Export(error=ExportError("it died", "", 0)), sources=(None,))
    tree.on_export = lambda path: crashed if path == "full_model" else None
    tree.build()
    tree.build()
    assert (tree.exported, tree.jobs) == (["full_model"], [])


def test_a_fault_of_the_machine_is_no_verdict_and_loses_no_other(tree):
    tree.rules = [alone("sine", ToolError("No space left on device"))]
    with pytest.raises(ToolError, match="No space"):  # no other test could do better
        tree.build(depth="fit")
    tree.rules = [alone("sine", ToolError("a worker was killed"))]
    assert not tree.build(depth="fit").passed
    assert tree.state.faults == ["No verdict on stablehlo.sine: a worker was killed"]
    tree.rules = []
    assert (tree.build(depth="fit").passed, tree.work) == (True, (True, 0, 1))


def test_a_build_that_ran_out_of_time_is_resumed_and_not_reused(tree):
    tree.time_is_up = lambda: len(tree.jobs) == 4
    assert not tree.build(depth="fit").complete
    tree.time_is_up = lambda: False
    assert (tree.build(depth="fit").passed, tree.work) == (True, (True, 0, 3))


def test_a_build_during_which_a_file_changed_says_so_and_is_not_reused(tree):
    tree.on_export = lambda path: tree.edit()
    (note,) = tree.build().notes
    assert note.startswith("During the build, file model.py changed")
    tree.file.write_text("# first")
    assert (tree.build().notes, tree.work) == ((), CAPTURE_ONLY)


def test_retry_failed_tests_the_failures_alone_and_keeps_the_new_verdicts(tree):
    tree.rules = [holding("exponential", REFUSED)]
    tree.build()
    tree.rules = []
    assert not tree.build().passed
    assert (tree.build(Settings(retry_failed=True)).passed, tree.work) == (True, (True, 0, 2))
    assert (tree.build().passed, tree.work) == (True, NOTHING)


def test_recheck_reports_what_came_out_otherwise(built):
    built.rules = [alone("sine", REFUSED)]
    built.build(Settings(recheck=1))
    (difference,) = built.state.differences
    assert (built.work, built.state.rechecked) == (
        COLD,
        14,
    )  # an export, 7 tests at fit and the 6 that passed
    assert difference.endswith("was a pass (fits), and is unsupported: failed to legalize")


def test_a_run_that_is_skipped_shares_the_verdict_of_compiling(tree):
    tree.build(depth="compile", all_modules=True)
    analysis = tree.build(host_budget=1)
    assert (tree.work, {finding[0] for finding in found(analysis)}) == (CAPTURE_ONLY, {"inconclusive"})
    assert tree.build(depth="compile", timeout=1.0).findings == ()


def test_a_damaged_entry_is_a_miss(built):
    key = next(iter(built.first.tests))
    built.store.put("verdict", key, b"\xc1")
    built.store.put("export", built.first.units[0].key, b"\xc1")
    built.edit()
    assert (replace(built.build(), analysed_at="", seconds={}), built.work) == (
        replace(built.first, analysed_at="", seconds={}),
        (True, 1, 1),
    )


def test_the_op_list_is_cached_by_the_same_rule_as_a_build(tree):
    def captured():
        tree.request = None
        assert len(tree.list_ops().ops) == 6
        return tree.request is not None

    assert [captured(), captured()] == [True, False]
    tree.edit()
    assert [captured(), captured()] == [True, False]
    tree.build()
    assert tree.work == (True, 0, 7)
