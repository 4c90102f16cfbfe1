"""Whether the model, the toolchain, the target or the options did it."""

import pytest
from msgspec.structs import replace

from tests.report.records import passing, run_of
from tests.runs.samples import retooled
from ttchop.diff import compare, view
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
    titles = [entry.title for one in view.sections(diff) if one.key == "causes" for entry in one.entries]
    assert diff.causes == list(dict.fromkeys(title.partition(":")[0] for title in titles))
    return titles


def sources(**fields):
    return replace(OLD, provenance=replace(SOURCES, **fields))


def test_an_edit_names_its_file_and_function():
    edited = sources(
        files=SOURCES.files | {"model.py": "9"}, functions=SOURCES.functions | {"model.py::Net.forward": "9"}
    )
    assert causes(edited) == ["model: model.py changed", "model: function model.py::Net.forward changed"]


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
