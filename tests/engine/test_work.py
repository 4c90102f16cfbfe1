"""Exactly how much work each kind of change costs, as (captured, modules exported, programs tested)."""

import os
import shutil
import sys

import pytest

from tests.engine.project import BAD, GOOD, Project, net, work
from tests.workspace import WITHOUT_RESIDENTS
from ttchop.deps.installed import package_file

pytestmark = pytest.mark.slow

BUILD = ("model.py", "--all-modules")
# Five modules. Four ops, and four whole graphs: that of the ReLU is its one op.
COLD = (True, 5, 8)


@pytest.fixture(scope="module")
def first(shared):
    (shared.path / "temp").mkdir()
    shared.write("model.py", net(BAD))
    usual = shared.env
    shared.env = usual | WITHOUT_RESIDENTS | {"TMPDIR": str(shared.path / "temp")}
    result, shared.env = shared.build(*BUILD), usual
    return result


@pytest.fixture
def built(shared, first):
    """The first build's folder with a copy of its store, to change at will."""
    project = Project.__new__(Project)
    project.path, project.listed = shared.path, {}
    store = shared.path.parent / "copy"
    shutil.copytree(shared.env["TTCHOP_CACHE_DIR"], store)
    project.env = shared.env | {"TTCHOP_CACHE_DIR": str(store)}
    yield project
    shutil.rmtree(store)
    shared.write("model.py", net(BAD))


def test_a_cold_build(shared, first):
    assert not list((shared.path / "temp").iterdir())
    assert work(first) == COLD
    assert first["explain"] == ["the store holds no finished build of this model"]


def test_no_change_imports_no_torch_and_starts_no_worker(built, first):
    built.env |= {"PATH": f"/elsewhere{os.pathsep}{built.env['PATH']}", "COLUMNS": "17", "UNRELATED": "1"}
    command = (
        "-X",
        "importtime",
        "-m",
        "ttchop",
        "build",
        *BUILD,
        "--target=mock",
        "--depth=compile",
        "--json",
    )
    done = built.run(sys.executable, *command, code=1)
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "ttchop.engine.model" in imported
    assert not imported & {"torch", "jax", "ttchop.workers.process", "jinja2"}
    assert (work(done.json()), done.json()["explain"]) == ((False, 0, 0), [])
    assert done.json()["findings"] == first["findings"]


def test_comments_and_layout_only_move_the_lines(built, first):
    built.write("model.py", '"""A model."""\n# hello\n\n' + net("(\n    x.cummax( -1 )\n    .values)  # why"))
    again = built.build(*BUILD)
    assert work(again) == (True, 0, 0)
    assert [result["findings"][0]["source"] for result in (first, again)] == ["model.py:12", "model.py:16"]


def test_an_edit_exports_the_module_and_its_ancestors(built):
    built.write("model.py", net(GOOD))
    again = built.build(*BUILD, code=0)
    assert work(again) == (True, 3, 3)  # the new op, and two graphs
    assert again["explain"] == ["file model.py changed", "function model.py::Suspect.forward changed"]
    built.write("model.py", net(BAD))
    assert work(built.build(*BUILD)) == (True, 0, 0)


def test_a_branch_for_the_device_does_not_make_other_edits_cost_more(project):
    top = "class Config:\n    scale = 2\n    unread = 1\ndef shift(x):\n    return x + 1"
    body = "shift(x) * self.config.scale if x.is_xla else x"
    source = net(body, top, "self.config = Config()")
    project.write("model.py", source)
    project.build(*BUILD, code=0)
    source = source.replace("self.stem(x))", "-self.stem(x))")
    source = source.replace("return model", "torch.manual_seed(1)\n    return Net()")
    project.write("model.py", source)
    assert work(project.build(*BUILD, code=0)) == (True, 1, 2)  # the root, its new op and its graph
    # A statement that runs on import may have any effect, so the user's three modules are traced again.
    project.write("model.py", source.replace("unread = 1", "unread = 2"))
    again = project.build(*BUILD, code=0)
    assert work(again) == (True, 3, 0)
    assert again["explain"][1:] == ["the code that runs as your files are imported changed"]


def test_a_new_width_exports_the_modules_that_it_changed(built):
    wider = "model.block.before = nn.Linear(32, 64, bias=False)"
    built.write("model.py", net(BAD, load=wider))
    assert work(built.build(*BUILD))[:2] == (True, 4)  # all but the stem


def test_new_weights_cost_no_export_and_no_test(built):
    built.write("model.py", net(BAD, load="nn.init.constant_(model.block.before.weight, 3)"))
    assert work(built.build(*BUILD)) == (True, 0, 0)


def test_another_folder_and_another_hash_seed_reuse_everything(built):
    built.write("elsewhere/model.py", net(BAD))
    built.env["PYTHONHASHSEED"] = "17"
    assert work(built.build("elsewhere/model.py", "--all-modules")) == (True, 0, 0)


def test_another_model_with_the_same_ops_tests_none(built):
    built.write(
        "other.py", net(BAD).replace("Suspect", "Pool").replace("Block", "Stage").replace("Net", "Other")
    )
    assert work(built.build("other.py", "--all-modules")) == (True, 3, 0)  # torch's two layers are the same


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (("--depth", "fit"), {}, "option depth changed: compile -> fit"),
        pytest.param(("--depth", "run"), {}, "option depth changed: compile -> run", marks=pytest.mark.full),
        (("--option", "optimization_level=0"), {}, "option compile_options changed"),
        ((), {"TT_SOMETHING_NEW": "1"}, "variable TT_SOMETHING_NEW is now set"),
    ],
)
def test_a_setting_of_the_toolchain_tests_again_and_exports_nothing(built, flags, variables, cause):
    built.env |= variables
    again = built.build(*BUILD, *flags)
    assert work(again) == (True, 0, 8)
    assert [line[: len(cause)] for line in again["explain"]] == [cause]


def test_the_plugin_counts_by_content_and_not_by_path_or_version(built, tmp_path):
    plugin = shutil.copy2(package_file("jax_plugins/libtt/libtt.so"), tmp_path)
    try:
        assert work(built.build(*BUILD, "--plugin", plugin)) == (True, 0, 0)
        with open(plugin, "ab") as file:
            file.write(b"rebuilt")
        again = built.build(*BUILD, "--plugin", plugin)
    finally:
        os.unlink(plugin)
    assert work(again) == (True, 0, 8)
    assert again["explain"][0].startswith("toolchain plugin changed")


def test_another_torch_exports_again_and_reuses_the_ops(built, tmp_path):
    (tmp_path / "torch-2.9.0+other.dist-info").mkdir()
    (tmp_path / "torch-2.9.0+other.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0+other\n")
    built.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), built.env.get("PYTHONPATH")]))
    again = built.build(*BUILD)
    assert work(again) == (True, 5, 0)
    assert "package torch changed" in again["explain"]


def test_no_cache_does_it_all(built):
    assert work(built.build(*BUILD, "--no-cache")) == COLD


def test_retry_failed_does_the_failures_alone(built):
    assert work(built.build(*BUILD, "--retry-failed")) == (True, 0, 4)


def test_recheck_does_every_hit_again(built):
    again = built.build("--recheck", *BUILD)
    assert (work(again), again["recheck"]) == (COLD, {"checked": 13, "differences": []})


def test_recheck_reports_and_mends_a_hit_that_is_wrong(built, monkeypatch):
    import msgspec

    from ttchop.records.verdict import Verdict
    from ttchop_cache import Store

    tests = built.analysis("Net")["tests"]
    key = next(key for key, test in tests.items() if test["program"]["op"] == "stablehlo.maximum")
    with Store(built.env["TTCHOP_CACHE_DIR"]) as store:
        store.put(
            "verdict", key, msgspec.msgpack.encode(Verdict(stage="stablehlo", kind="crash", message="no"))
        )
    (difference,) = built.build(*BUILD, "--recheck=1", code=3)["recheck"]["differences"]
    assert difference.startswith("stablehlo.maximum") and difference.endswith(
        "was crash: no, and is a pass (compiled)"
    )
    built.write("model.py", net(BAD) + "\n")
    assert len(built.build(*BUILD)["findings"]) == 1
