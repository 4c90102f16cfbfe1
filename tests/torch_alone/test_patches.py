"""ttchop knows this torch, names one that it does not, and needs no torch-xla for what is torch's alone."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo import trace_rules

from ttchop.errors import ToolError
from ttchop.frontends.worker.patches import KNOWN_RELEASES, Dynamo, Torch, check
from ttchop.frontends.worker.reuse.walk import Walk

DYNAMOS_OWN_SETS = ("_builtin_function_ids", "_builtin_constant_ids", "_numpy_function_ids")
MARKS = sorted(
    name
    for name, one in vars(trace_rules).items()
    if isinstance(one, trace_rules.FunctionIdSet) and name not in DYNAMOS_OWN_SETS
)


def test_each_name_is_as_declared():
    assert torch.__version__.rpartition(".")[0] in KNOWN_RELEASES
    assert [name for table in (Torch, Dynamo) for name in table if name.difference()] == []


def test_each_optional_name_is_in_the_newest_release():
    newest = torch.__version__.startswith(KNOWN_RELEASES[-1])
    assert {name.exists() for name in Dynamo if name.optional} == {newest}


def test_the_error_names_the_release_and_all_that_differs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    monkeypatch.setattr("torch._dynamo.utils.run_node", lambda node, args: None)
    monkeypatch.delattr("torch._dynamo.convert_frame._compile")
    with pytest.raises(ToolError, match=r"does not know torch 2\.99\.0") as raised:
        check(Dynamo)
    assert "torch._dynamo.convert_frame._compile is missing" in str(raised.value)
    assert "run_node takes (node, args), not (tracer, node, args, kwargs, nnmodule)" in str(raised.value)


def test_a_parameter_that_is_only_passed_on_may_change(monkeypatch):
    monkeypatch.setattr("torch._dynamo.convert_frame._compile", lambda code, other: None)
    assert Dynamo.COMPILE_FRAME.difference() is None


@pytest.mark.parametrize("name", MARKS)
def test_each_mark_that_dynamo_keeps_for_a_function_is_in_its_fingerprint(name):
    def function():
        pass

    def fingerprint():
        walk = Walk(Mock(name_of=str), {}, [])
        walk.add("function", function)
        return walk.run()

    before = fingerprint()
    getattr(trace_rules, name).add(id(function))
    try:
        assert fingerprint() != before
    finally:
        getattr(trace_rules, name).remove(id(function))


@pytest.mark.slow
def test_the_capture_the_backend_and_the_graph_breaks_load_without_torch_xla():
    worker = "ttchop.frontends.worker"
    modules = [f"{worker}.{name}" for name in ("capture.forward", "trace.graph_breaks", "trace.fx_origins")]
    code = f"import sys, ttchop.frontends.dynamo.worker.backend, {', '.join(modules)}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "torch_xla" not in done.stdout.split()


# The server's dynamo loses a name that the default front end patches, or one that it imports.
LOSES = """
import os, sys
if "ttchop.frontends.worker.main" in sys.orig_argv:
    import torch._dynamo
    del {}
"""


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["torch._dynamo.pgo._hash_containing_file", "torch._dynamo.exc.SkipFrame"])
def test_a_build_names_the_torch_that_its_front_end_does_not_know(project, lost):
    project.write("hook/sitecustomize.py", LOSES.format(lost))
    project.model("x.abs()")
    path = f"{project.path}/hook:{Path(__file__).parents[1]}/stand_ins/without_xla"
    project.env |= {"PYTHONPATH": path, "TTCHOP_SERVER": "0"}
    said = project.ttchop("build", "model.py", "--target=cpu", code=3).err
    assert f"ttchop does not know torch {torch.__version__}" in said and lost.rpartition(".")[2] in said
    assert "Traceback" not in said
    if "pgo" in lost:
        assert project.build("model.py", "--front-end=torch-xla", flags=["--target=cpu"])["findings"]
