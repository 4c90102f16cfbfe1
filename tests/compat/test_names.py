"""The original's ten names: their signatures, and those that need no toolchain."""

import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ttchop
from ttchop.errors import InputError, ToolError

SIGNATURES = {
    "ModuleNode": "module_id, class_name, module_path, parent_path, children=<factory>, status=None,"
    " failed_ops=<factory>, op_by_op_report_path=None",
    "build_module_tree": "modules_data",
    "extract_unique_modules": "load_fn, get_sample_input, output_path='unique_modules.json', model_path=None,"
    " inputs_path=None, use_device=True",
    "generate_summary": "modules_json_path",
    "generate_visualization": "modules_json_path, output_path=None",
    "get_module_by_path": "model, path",
    "load_function_from_path": "path",
    "run_hierarchical_op_by_op": "root, module_irs_base, project_root, modules_json_path, model_path,"
    " inputs_path, output_dir, root_only=False",
    "setup_tt_device": "",
    "update_modules_with_status": "modules_data, root",
}


def test_the_names_and_their_signatures():
    def signature(name):
        parameters = inspect.signature(getattr(ttchop, name)).parameters.values()
        return ", ".join(str(one.replace(annotation=one.empty)) for one in parameters)

    assert {name: signature(name) for name in ttchop.__all__} == SIGNATURES
    assert set(SIGNATURES) <= set(dir(ttchop))
    assert not hasattr(ttchop, "nodes")


def test_imports_are_lazy():
    program = """
import sys
before = set(sys.modules)
import ttchop
assert set(sys.modules) - before == {"ttchop"}
from ttchop import *
import ttchop.api
assert not {"torch", "jaxlib", "numpy", "jinja2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def listing(root="full_model", **metadata):
    """`b` was merged into `a`, so `b.odd` has no parent among the unique modules."""
    places = [(root, None), ("a", root), ("a.twice", "a"), ("a.twice", "a"), ("b.odd", "b"), ("a.x.y", "a.x")]
    modules = [
        {
            "id": f"mod_{n:03}",
            "class_name": "Net",
            "module_path": path,
            "parent": parent,
            "input_shapes": ["1"],
        }
        for n, (path, parent) in enumerate(places)
    ]
    return {"metadata": {"model_class": "Net", **metadata}, "modules": modules}


@pytest.mark.parametrize("name", ["full_model", "(root)"])
def test_the_tree_hangs_each_module_under_its_closest_ancestor(name):
    data = listing(name)
    root = ttchop.build_module_tree(data)
    assert [child.module_path for child in root.children] == ["a", "b.odd"]
    first, second, deep = root.children[0].children
    assert (first.module_id, second.module_id, deep.module_path) == ("mod_002", "mod_003", "a.x.y")
    first.status, second.status, second.failed_ops = "success", "failed", [{"op_name": "x"}]
    assert ttchop.update_modules_with_status(data, root) is data
    assert [entry["status"] for entry in data["modules"]] == [None, None, "success", "failed", None, None]
    assert data["modules"][3]["failed_ops"] == [{"op_name": "x"}]
    assert ttchop.build_module_tree({"modules": []}) is None


@pytest.mark.parametrize(
    ("status", "metadata", "words", "evidence"),
    [
        (None, {}, "UNDECIDED", False),
        ("failed", {}, "FAILED", False),
        ("success", {}, "PASSED", True),
        ("success", {"front_end": "torch-xla", "target": "mock"}, "PASSED", False),
    ],
)
def test_reports_of_a_lone_file_claim_no_more_than_it_shows(tmp_path, status, metadata, words, evidence):
    data = listing(**metadata)
    for entry in data["modules"]:
        entry["status"] = status
    source = tmp_path / "modules.json"
    source.write_text(json.dumps(data))
    assert ttchop.generate_summary(source) == tmp_path / "summary.md"
    summary = (tmp_path / "summary.md").read_text()
    assert f"## Status: {words}" in summary
    assert ("Evidence: ran" in summary) == evidence
    assert ttchop.generate_visualization(source) == tmp_path / "analysis_report.html"
    assert words in ttchop.generate_visualization(str(source), tmp_path / "new/page.html").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"modules": [1]}', '{"modules": []}'])
def test_a_damaged_file_gives_no_report(tmp_path, text):
    (tmp_path / "modules.json").write_text(text)
    with pytest.raises(InputError, match=r"modules\.json"):
        ttchop.generate_summary(tmp_path / "modules.json")


def test_loading_a_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "a::b"
    folder.mkdir()
    (folder / "neighbour_of_net.py").write_text("size = 1")
    (folder / "notes.txt").touch()
    for added in (1, 2):  # an edit shows at once
        (folder / "net.py").write_text(f"from neighbour_of_net import size\ndef f(): return size + {added}")
        assert ttchop.load_function_from_path(f"{folder}/net.py::f")() == 1 + added
    refused = {
        "gone.py::f": FileNotFoundError,
        "notes.txt::f": ImportError,
        "net.py::g": AttributeError,
        "net.py::size": TypeError,
    }
    for name, error in refused.items():
        with pytest.raises(error):
            ttchop.load_function_from_path(f"{folder}/{name}")
    with pytest.raises(ValueError, match=r"file\.py::function"):
        ttchop.load_function_from_path("net.py")


def test_the_device_needs_tenstorrents_plugin(tmp_path, monkeypatch):
    chosen = []
    runtime = SimpleNamespace(set_device_type=chosen.append)
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(runtime=runtime, device=lambda: chosen[:]))
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    with pytest.raises(ToolError, match="pjrt-plugin-tt"):
        ttchop.setup_tt_device()
    info = tmp_path / "pjrt_plugin_tt-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pjrt-plugin-tt\n")
    (info / "entry_points.txt").write_text("[torch_xla.plugins]\ntt = torch_plugin_tt:TTPlugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ttchop.setup_tt_device() == ["TT"]
