import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.targets.machine import FIRST, SECOND, colleagues_shell
from ttchop.deps.variables import BACKEND_PREFIX, EXPORT_PREFIXES, variable_parts
from ttchop.errors import InputError, ToolError
from ttchop.records.options import Options
from ttchop.targets.cards import visible_cards
from ttchop.targets.environment import after_loading, before_loading
from ttchop.targets.fingerprint import files_digest
from ttchop.targets.resolve import resolve

SUMMARY = "commit=95c1c1ce, tt-mlir-commit=19c86fca, tt-metal-commit=0a1b2c3d, build-type=release"


@pytest.fixture
def target(machine, store):
    def resolved(environ=None, **fields):
        environ = {"TTCHOP_HOME": os.environ["TTCHOP_HOME"]} | (environ or {})
        return resolve(Options(**{"plugin": str(machine.plugin)} | fields), store, environ)

    return resolved


@pytest.fixture
def wheel(tmp_path, monkeypatch, machine):
    """Tenstorrent's wheel as its setup.py lays it out."""
    site = tmp_path / "site"
    (site / "pjrt_plugin_tt/tt-metal").mkdir(parents=True)
    (site / "pjrt_plugin_tt/pjrt_plugin_tt.so").write_text("the official plugin")
    (site / "pjrt_plugin_tt-1.5.0.dist-info").mkdir()
    (site / "pjrt_plugin_tt-1.5.0.dist-info/METADATA").write_text(
        f"Name: pjrt-plugin-tt\nSummary: {SUMMARY}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site))
    return site / "pjrt_plugin_tt"


@pytest.fixture
def simulator(tmp_path):
    (tmp_path / "libttsim.so").write_text("a simulator")
    (tmp_path / "soc_descriptor.yaml").write_text("# unlike blackhole\narch_name: WORMHOLE_B0\n")
    return str(tmp_path / "libttsim.so")


def test_the_official_plugin_comes_first_with_its_three_commits(wheel, target):
    found = target(plugin=None)
    assert (found.plugin, found.label) == (str(wheel / "pjrt_plugin_tt.so"), "pjrt-plugin-tt 1.5.0")
    assert [found.parts[name] for name in ("tt-xla", "tt-mlir", "tt-metal")] == [
        "95c1c1ce",
        "19c86fca",
        "0a1b2c3d",
    ]


def test_the_official_plugin_gets_its_loaders_variables(wheel, target, tmp_path):
    found = target(plugin=None, arch="wormhole")
    environ = before_loading(found, tmp_path)
    assert (environ["TT_PJRT_PLUGIN_DIR"], environ["TT_METAL_RUNTIME_ROOT"]) == (
        str(wheel),
        f"{wheel}/tt-metal",
    )
    with pytest.raises(ToolError, match=r"no mock wormhole card: .*wormhole_N150\.yaml"):
        after_loading(found, tmp_path, environ)


@pytest.fixture
def link(tmp_path):
    """Makes the `ldd` in `tmp_path` list these libraries, beside one of the system's."""

    def against(*libraries):
        lines = (f"echo '{path.name} => {path} (0x1)'" for path in (Path("/lib/libc.so.6"), *libraries))
        (tmp_path / "ldd").write_text("\n".join(["#!/bin/sh", *lines]))
        (tmp_path / "ldd").chmod(0o755)

    return against


def test_a_rebuilt_library_beside_the_plugin_changes_the_key(target, link, tmp_path):
    environ, library = {"PATH": str(tmp_path)}, tmp_path / "libTTMLIRCompiler.so"
    library.write_text("old")
    link(library)
    before = target(environ).parts
    link()
    assert target(environ).parts == before  # the list is kept
    library.write_text("rebuilt")
    link(library)
    after = target(environ).parts
    assert {name for name in before if before[name] != after[name]} == {"libraries"}


def test_a_library_that_a_rebuilt_one_brings_in_is_in_the_key(target, link, tmp_path):
    environ, compiler, added = {"PATH": str(tmp_path)}, tmp_path / "compiler.so", tmp_path / "added.so"
    compiler.write_text("old")
    link(compiler)
    target(environ)
    compiler.write_text("it needs the other")
    added.write_text("old")
    link(compiler, added)
    before = target(environ).parts
    added.write_text("rebuilt")
    assert target(environ).parts != before


def test_a_library_that_is_put_earlier_on_the_search_path_changes_the_key(target, link, tmp_path):
    (first := tmp_path / "first").mkdir()
    environ = {"PATH": str(tmp_path), "LD_LIBRARY_PATH": f"{first}:/nowhere"}
    (tmp_path / "compiler.so").write_text("released")
    link(tmp_path / "compiler.so")
    before = target(environ).parts
    (first / "compiler.so").write_text("patched")
    link(first / "compiler.so")
    assert target(environ).parts != before


def test_files_with_one_content_have_one_digest_in_any_order(store, tmp_path):
    paths = [tmp_path / "libcompiler.so", tmp_path / "libcompiler.so.22"]
    for path in paths:
        path.write_text("the same")
    assert files_digest(paths, store) == files_digest(paths[::-1], store)


def test_auto_takes_a_card_if_there_is_one(machine, target):
    assert target().name == "mock"
    machine.add_card(0, FIRST, "0x401e", "n150", "18.12.0.0")
    found = target()
    assert (found.name, found.arch) == ("device", "wormhole")
    assert [found.parts[name] for name in ("board", "firmware", "driver")] == ["n150", "18.12.0.0", "2.5.0"]
    assert target(arch="blackhole").name == "mock"
    assert "firmware" not in target(target="mock").parts


def test_cards_of_two_kinds_need_a_choice(machine, target):
    machine.add_card(1, FIRST, "0x401e", "n150")
    machine.add_card(0, SECOND)
    with pytest.raises(InputError, match="cards of one kind"):
        target()
    assert target(arch="blackhole").parts["board"] == "p150"
    assert [target({"TT_VISIBLE_DEVICES": name}).arch for name in ("0", SECOND)] == ["wormhole", "blackhole"]


def test_boards_that_differ_in_cooling_are_one_kind(machine, target):
    machine.add_card(0, FIRST, board="p150b")
    machine.add_card(1, SECOND, board="p150a")
    assert target().parts["board"] == "p150"
    # A cluster's nodes each resolve one card, and must agree.
    assert target({"TT_VISIBLE_DEVICES": FIRST}) == target({"TT_VISIBLE_DEVICES": SECOND}) == target()


def test_visible_devices_are_read_as_the_driver_reads_them(machine, target):
    machine.add_card(0, FIRST)
    machine.add_card(1, SECOND)
    for value, numbers in {"": [], "41:00.0": [1], "0000:": [0, 1], "1, 0": [1, 0], "1": [1]}.items():
        assert [card.number for card in visible_cards({"TT_VISIBLE_DEVICES": value})] == numbers
    assert target({"TT_VISIBLE_DEVICES": ""}).name == "mock"
    with pytest.raises(ToolError, match="no card that TT_VISIBLE_DEVICES"):
        target({"TT_VISIBLE_DEVICES": ""}, target="device")


def test_a_p300_without_its_mesh_says_so(machine, target, tmp_path):
    machine.add_card(0, FIRST, board="p300a")
    with pytest.raises(ToolError, match=r"one chip of a p300 .*p150_mesh_graph_descriptor"):
        after_loading(target(), tmp_path, {})


def test_colleagues_share_keys(wheel, target, tmp_path):
    (wheel / "tt-metal/ttnn").mkdir()
    (wheel / "tt-metal/ttnn/kernel.cpp").write_text("one")
    theirs = colleagues_shell(shutil.copytree(wheel, tmp_path / "another home"))
    assert target(theirs, plugin=None).parts == target(plugin=None).parts
    assert variable_parts(theirs, (*EXPORT_PREFIXES, BACKEND_PREFIX)) == {}
    flagged = {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"}
    assert target(theirs | flagged, plugin=None).parts.keys() - target(plugin=None).parts.keys() == {
        "$XLA_FLAGS"
    }


def test_a_variable_that_is_in_no_key_reaches_no_test(target, tmp_path, monkeypatch):
    shell = colleagues_shell(tmp_path) | {"TT_VISIBLE_DEVICES": "1", "TT_MESH_GRAPH_DESC_PATH": "x"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    passed_on = {"TT_METAL_RUNTIME_ROOT", "TT_METAL_OPERATION_TIMEOUT_SECONDS", "XLA_FLAGS"}
    assert shell.keys() & before_loading(target(), tmp_path).keys() == passed_on


@pytest.mark.parametrize("name", ["mock", "sim"])
def test_a_users_cluster_is_passed_on_and_counts_by_content(target, simulator, tmp_path, monkeypatch, name):
    files = {
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": tmp_path / "a.yaml",
        "TT_MESH_GRAPH_DESC_PATH": tmp_path / "mesh",
    }
    for variable, path in files.items():
        path.write_text("wormhole")
        monkeypatch.setenv(variable, str(path))
    fields = {"simulator": simulator} if name == "sim" else {"target": name}
    seen = [target(os.environ, **fields)]
    assert files.keys() <= before_loading(seen[0], tmp_path).keys()
    for path in files.values():
        path.write_text("wormhole, edited")
        seen.append(target(os.environ, **fields))
    assert len({repr(one.parts) for one in seen}) == 3
    assert not any(f"${variable}" in seen[0].parts for variable in files)


def test_variables_count_unless_harmless(target):
    harmless = {"TT_LOGGER_LEVEL": "debug", "TTCHOP_VERBOSE": "1", "HOME": "/x"}
    assert target(harmless).parts == target().parts
    assert target({"TT_METAL_WATCHER": "1"}).parts.keys() - target().parts.keys() == {"$TT_METAL_WATCHER"}


def test_a_simulator_names_its_chip(target, simulator, tmp_path):
    found = target(simulator=simulator)
    assert (found.name, found.arch, found.info.compares_numbers) == ("sim", "wormhole", True)
    assert target({"TT_METAL_SIMULATOR": simulator}, target="sim") == found
    environ = before_loading(found, tmp_path)
    assert (environ["TT_METAL_SIMULATOR"], environ["TT_METAL_SLOW_DISPATCH_MODE"]) == (simulator, "1")
    with pytest.raises(InputError, match="describes a wormhole chip"):
        target(simulator=simulator, arch="blackhole")
    (tmp_path / "soc_descriptor.yaml").unlink()
    with pytest.raises(InputError, match=r"soc_descriptor\.yaml"):
        target(simulator=simulator)


def test_a_system_descriptor_takes_the_place_of_any_card(machine, target, tmp_path):
    machine.add_card(0, FIRST)
    (descriptor := tmp_path / "n150.ttsys").write_text("one")
    found = target(system_desc=str(descriptor), depth="compile")
    assert (found.name, found.arch) == ("mock", "unknown")
    assert before_loading(found, tmp_path)["TT_COMPILE_ONLY_SYSTEM_DESC"] == str(descriptor)
    descriptor.write_text("two")
    assert target(system_desc=str(descriptor), depth="compile").parts != found.parts


def test_the_users_variables_cannot_turn_a_card_into_a_mock(machine, target, tmp_path, monkeypatch):
    machine.add_card(0, FIRST)
    names = {"TT_METAL_MOCK_CLUSTER_DESC_PATH", "TT_COMPILE_ONLY_SYSTEM_DESC", "TT_METAL_SIMULATOR"}
    for name in names:
        monkeypatch.setenv(name, "x")
    assert not names & before_loading(target(), tmp_path).keys()


@pytest.mark.parametrize(
    ("fields", "error", "said"),
    [
        ({"target": "device"}, ToolError, "no card.*--target mock"),
        ({"target": "sim"}, InputError, "needs --simulator"),
        ({"simulator": "/none.so"}, InputError, "no simulator at /none.so"),
        ({"target": "mock", "simulator": "x"}, InputError, "--simulator does not go with the target mock"),
        ({"target": "device", "system_desc": "x"}, InputError, "--system-desc does not go"),
        ({"system_desc": "x"}, InputError, "needs --depth compile"),
        ({"system_desc": "/none", "depth": "compile"}, InputError, "no system descriptor at"),
        ({"plugin": "/none.so"}, InputError, "no plugin at"),
        ({"target": "cpu", "depth": "compile"}, InputError, "needs --depth run"),
        ({"compile_options": {"dry_run": "1"}}, InputError, "ttchop's own"),
        ({"compile_options": {"optimisation_level": "1"}}, InputError, r"Did you mean optimization_level\?"),
        ({"compile_options": {"Enable-Trace": "1"}}, InputError, r"Did you mean enable_trace\?"),
        ({"compile_options": {"experimental_kv_cache_dtype": "x"}}, InputError, "mean experimental-kv-cache"),
    ],
)
def test_bad_options(target, fields, error, said):
    with pytest.raises(error, match=said):
        target(**fields)


def test_nothing_heavy_is_imported():
    code = "import sys, ttchop.targets.resolve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "jax", "jaxlib", "torch", "ttchop.pools.local"} & set(loaded.split())
