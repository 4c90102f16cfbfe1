"""--recheck and --retry-failed mend every copy of a result. Work is (captured, exported, tested)."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from tests.engine.scripted import REFUSED, Script, alone, holding
from ttchop.engine.context.settings import Settings
from ttchop.errors import InputError
from ttchop.frontends import toolchain
from ttchop.records.export import ExportError
from ttchop.records.job import Result
from ttchop.records.verdict import Verdict
from ttchop_cache import Store, remote_io

NOTHING, CAPTURE_ONLY = (False, 0, 0), (True, 0, 0)
RECHECK, RETRY = Settings(recheck=1), Settings(retry_failed=True)
EITHER_FLAG = pytest.mark.parametrize("again", [RECHECK, RETRY], ids=["recheck", "retry-failed"])


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def machine(tmp_path, monkeypatch, warnings):
    """Opens a machine's store on the shared cache, and gives the Script of one of its models."""
    monkeypatch.setattr(toolchain, "package_parts", lambda *_: {})
    monkeypatch.setattr(remote_io, "WAIT_BUDGET", 600.0)

    @contextmanager
    def opened(name, model="first", shared=True, **options):
        folder = tmp_path / name / model
        folder.mkdir(parents=True, exist_ok=True)
        remote = str(tmp_path / "team") if shared else None
        with Store(tmp_path / name / "store", remote, warn=warnings.append, **options) as store:
            yield Script(store, folder, "tree")

    return opened


def refuse_an_op(script):
    script.rules = [holding("sine", REFUSED)]


def fail_the_export(script):
    def export(path):
        if path == "full_model":
            exported = script.recorded.exports[script.recorded.capture.calls[0].key]
            failed = replace(exported.export, graphs=(), log=None, error=ExportError("a glitch", "", 0))
            return replace(exported, export=failed)
        return None

    script.on_export = export


@pytest.fixture(params=[refuse_an_op, fail_the_export])
def spread(request, machine):
    """A false failure that the nightly job stored, and that a second model and a laptop have reused."""
    with machine("nightly") as script:
        request.param(script)
        assert not script.build(depth="fit").passed
    for name, model in (("nightly", "second"), ("laptop", "first")):
        with machine(name, model) as script:
            assert (script.build(depth="fit").passed, script.work) == (False, CAPTURE_ONLY)


@EITHER_FLAG
def test_a_mend_reaches_other_models_and_the_shared_cache(spread, machine, warnings, again):
    with machine("nightly") as script:
        assert script.build(again, depth="fit").passed
        assert (script.build(depth="fit").passed, script.work) == (True, NOTHING)
    for name, model in (("nightly", "second"), ("newcomer", "first")):
        with machine(name, model) as script:
            assert (script.build(depth="fit").passed, script.work) == (True, CAPTURE_ONLY)
            assert (script.build(depth="fit").passed, script.work) == (True, NOTHING)
    assert not warnings


@pytest.mark.parametrize("offline", [False, True])
def test_a_colleagues_copy_goes_with_their_next_build_though_nothing_changed(spread, machine, offline):
    with machine("nightly", shared=not offline) as script:
        script.build(RECHECK, depth="fit")
    with machine("nightly") as script:  # it sends what was withdrawn offline
        assert (script.build(depth="fit").passed, script.work) == (True, NOTHING)
    with machine("laptop", shared=False) as script:
        assert (script.build(depth="fit").passed, script.work) == (False, NOTHING)
    with machine("laptop", read_only=True) as script:
        assert (script.build(depth="fit").passed, script.work[:2]) == (True, (True, 0))
        assert script.state.causes == ["a result that it used came out otherwise when it was done again"]


@EITHER_FLAG
def test_a_reader_mends_its_own_store_for_good_and_is_told_so(spread, machine, warnings, again):
    with machine("laptop", read_only=True) as script:
        assert script.build(again, depth="fit").passed
    assert ["is read-only here" in warning for warning in warnings] == [True]
    with machine("laptop", read_only=True) as script:
        script.store.gc(0)
        assert script.build(depth="fit").passed
    with machine("newcomer") as script:
        assert not script.build(depth="fit").passed


def test_recheck_mends_the_shared_copy_though_the_local_one_is_right(spread, machine):
    with machine("bench", shared=False) as script:
        assert script.build(depth="fit").passed
    with machine("bench") as script:
        script.build(RECHECK, depth="fit")
        assert script.state.differences
    with machine("newcomer") as script:
        assert (script.build(depth="fit").passed, script.work) == (True, CAPTURE_ONLY)


def test_a_mended_export_reaches_the_op_list(tree):
    fail_the_export(tree)
    assert len(tree.list_ops().gaps) == 1
    tree.on_export = lambda path: None
    tree.build(RETRY)
    assert tree.list_ops().gaps == ()


@EITHER_FLAG
def test_results_that_hold_cost_no_other_build_anything(tree, again):
    refuse_an_op(tree)
    tree.build(depth="fit", all_modules=True)
    tree.build(again, depth="fit")
    tree.build(depth="fit", all_modules=True)
    assert tree.work == NOTHING


def test_a_build_that_did_not_use_the_wrong_result_is_kept(tree):
    tree.build(module="stem")
    tree.build()
    refuse_an_op(tree)
    tree.build(RECHECK)
    tree.build(module="stem")
    assert tree.work == NOTHING


def test_a_pass_is_dropped_even_if_what_contradicts_it_cannot_be_stored(tree):
    tree.build(depth="fit")
    hung = Verdict(stage="compiled", kind="timeout", message="no answer")
    tree.rules = [alone("sine", Result(verdict=hung, reusable=False))]
    tree.build(RECHECK, depth="fit")
    tree.rules = []
    tree.build(depth="fit")
    assert tree.work == (True, 0, 1)


def test_a_change_that_only_a_recheck_sees_reaches_the_models_other_results(tree):
    tree.build(depth="fit"), tree.build(depth="compile"), tree.list_ops()
    tree.edited.add("full_model")
    tree.build(RECHECK, depth="fit")
    tree.build(depth="compile")
    assert tree.state.work.captured
    tree.request = None
    tree.list_ops()
    assert tree.request
    tree.build(depth="fit")
    assert tree.work == NOTHING


def test_a_model_that_a_recheck_finds_broken_does_not_pass_again(tree):
    def broken(path):
        raise InputError("it no longer loads")

    tree.build()
    tree.on_export = broken
    with pytest.raises(InputError):
        tree.build(RECHECK)
    tree.build()
    assert tree.state.work.captured
