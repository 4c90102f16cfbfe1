"""Whether the model, the toolchain, the target or the options did it."""

import pytest
from msgspec.structs import replace

from tests.report.records import model, passing, run_of
from tests.runs.samples import retooled
from ttchop.diff import compare
from ttchop.diff.cause_list import cause_entries
from ttchop.records.options import Options
from ttchop.records.run import Provenance
from ttchop.runs.opened import OpenRun

SOURCES = Provenance(
    files={"model.py": "1", "../lib/layers.py": "2"},
    functions={"model.py::Net.forward": "3", "model.py::load_model": "4"},
    packages={"transformers": "5.1"},
)
PARTS = {"torch": "2.9.0", "plugin": "a" * 32, "$TT_METAL_HOME": "6"}
OLD = retooled(passing(provenance=SOURCES), parts=PARTS)


def causes(new, **run):
    diff = compare(OpenRun(run_of(OLD), lambda _: None), OpenRun(run_of(new, **run), lambda _: None))
    titles = [entry.title for entry in cause_entries(diff)]
    assert diff.causes == list(dict.fromkeys(title.partition(":")[0] for title in titles))
    return titles


def sources(**fields):
    return replace(OLD, provenance=replace(SOURCES, **fields))


def test_an_edit_names_its_file_and_function():
    edited = sources(
        files=SOURCES.files | {"model.py": "9"}, functions=SOURCES.functions | {"model.py::Net.forward": "9"}
    )
    assert causes(edited) == ["model: model.py changed (Net.forward)"]


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (sources(packages={"transformers": "5.2"}), "model: package transformers 5.1 → 5.2"),
        (sources(variables={"LAYERS": "7"}), "model: variable LAYERS added"),
        (retooled(OLD, parts=PARTS | {"torch": "2.10"}), "toolchain: torch 2.9.0 → 2.10"),
        (retooled(OLD, parts=PARTS | {"$TT_METAL_HOME": "7"}), "toolchain: variable TT_METAL_HOME changed"),
        (retooled(OLD, target="device", parts=PARTS | {"firmware": "19"}), "target: mock → device"),
        (retooled(OLD, arch="wormhole"), "target: chip blackhole → wormhole"),
        (replace(OLD, options=Options(depth="compile")), "options: depth run → compile"),
        (replace(OLD, options=Options(compile_options={"x": "1"})), "options: compile_options.x unset → 1"),
    ],
)
def test_one_change_is_one_cause(new, said):
    assert causes(new) == [said]


def test_a_plugin_given_by_its_path_is_a_toolchain_and_no_option():
    new = retooled(OLD, plugin="jax-tt-plugin 0.1.2", parts=PARTS | {"plugin": "b" * 32})
    assert causes(replace(new, options=Options(plugin="/old/libtt.so"))) == [
        "toolchain: plugin jax-tt-plugin 0.1.3 (community build) → jax-tt-plugin 0.1.2"
    ]


def test_a_new_ttchop_is_part_of_the_toolchain():
    assert causes(OLD, version="0.2.0") == ["toolchain: ttchop 0.1.0 → 0.2.0"]


def test_another_machine_is_no_cause():
    moved = sources(files={"model.py": "1", "../../common/layers.py": "2"})
    moved = replace(moved, hostname="runner", options=Options(target="mock"))
    assert (
        causes(retooled(moved, parts=PARTS | {"$TT_METAL_HOME": "7"}), subject="/ci/model.py::load_model")
        == []
    )


def test_a_function_whose_file_is_not_listed_is_a_cause_of_its_own():
    edited = sources(functions=SOURCES.functions | {"model.py::Net.forward": "9"})
    assert causes(edited) == ["model: function model.py::Net.forward changed"]


def suite_causes(old, new):
    """Each cause of two suites, after the names that it stands under."""
    runs = (run_of(*(model(one, name) for name, one in side.items()), suite=True) for side in (old, new))
    diff = compare(*(OpenRun(run, lambda _: None) for run in runs))
    return [([place.name for place in entry.places], entry.title) for entry in cause_entries(diff)]


def test_a_shared_file_is_one_cause_and_two_files_of_one_name_are_two():
    def edited(own, library="2"):
        return sources(files={"model.py": own, "../lib/layers.py": library})

    new = {"a": edited("8", "7"), "b": edited("9", "7"), "c": OLD}
    assert suite_causes(dict.fromkeys("abc", OLD), new) == [
        (["a", "b"], "model: ../lib/layers.py changed"),
        (["a"], "model: model.py changed"),
        (["b"], "model: model.py changed"),
    ]


def test_the_toolchain_comes_first_and_is_not_blamed_for_new_models():
    new = dict.fromkeys("xyzab", retooled(OLD, parts=PARTS | {"torch": "2.10"}))
    assert suite_causes(dict.fromkeys("ab", OLD), new) == [
        (["all 2 models with a result in both runs"], "toolchain: torch 2.9.0 → 2.10"),
        (["x", "y", "z"], "model: added"),
    ]
