"""`ttchop build --ir`, on the real toolchain."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.ir_files.dumps import SECOND_LINE, TIME, T, shlo, write_dump
from tests.workspace import QUICK, Workspace
from ttchop.frontends.ir_files.files import MAX_BYTES, find_files
from ttchop.records.manifest import Manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def build(space, *paths, code=0, flags=QUICK):
    return space.ttchop("build", "--ir", *paths, *flags, "--json", code=code).json()


def counts(result):
    return [
        result["work"][name] for name in ("modules_exported", "modules_reused", "ops_tested", "ops_reused")
    ]


def test_every_form_of_jax_output_gives_the_same_programs(space):
    two_chips = ("JAX_PLATFORMS=cpu", "JAX_NUM_CPU_DEVICES=2")
    space.run("env", *two_chips, sys.executable, Path(__file__).with_name("jax_output.py"))
    first = build(space, ".", flags=("--target", "mock"))
    forms = ["bytecode", "located", "portable", "sharded", "sharded_portable", "text"]
    assert first["modules"] == {"full_model": "inherited_success"} | dict.fromkeys(forms, "success")
    assert first["evidence"] == "ran"
    assert counts(first) == [6, 0, 3, 0]  # a product, a maximum and the whole graph
    assert ["Sharding annotations were dropped" in note for note in first["notes"]] == [True]
    assert "StableHLO" not in "".join(find_files([str(space.path)], Manifest())[0])  # its own output


def test_a_failure_in_collected_irs_has_its_file_line_and_torch_op(space):
    folder = space.path / "collected"
    write_dump(folder / "good", "abs")
    write_dump(folder / "torch", "cholesky")
    before = build(space, "collected", code=1)
    assert before["modules"]["good.irs.shlo_net_g0"] == "success"
    assert before["modules"]["torch"] == "failed"
    [finding] = before["findings"]
    assert (finding["kind"], finding["op"]) == ("unsupported", "stablehlo.cholesky")
    assert finding["source"] == f"torch/irs/shlo_net_g0_{TIME + 1}.mlir:6"
    assert finding["torch_op"] == "aten::second"
    assert counts(before) == [2, 0, 5, 0]

    named = {next(folder.glob(f"torch/irs/{stage}_net*")): line for stage, line in SECOND_LINE.items()}
    out = build(space, *named, code=1)["folder"]
    [finding] = json.loads((space.path / out / "run.json").read_text())["models"][0]["analysis"]["findings"]
    assert [origin["source"] for origin in finding["origins"]] == [
        f"{path.name}:{line}" for path, line in named.items()
    ]

    shutil.rmtree(folder)
    write_dump(folder / "good", "abs", time=TIME + 100)
    write_dump(folder / "torch", "abs", time=TIME + 100)
    after = build(space, "collected")
    assert counts(after) == [1, 1, 0, 3]
    diff = space.ttchop("diff", before["run"], after["run"], "--json").json()
    assert ([fix["op"] for fix in diff["fixed"]], diff["added"]) == (["stablehlo.cholesky"], [])


def test_each_function_and_module_of_a_file_is_tested(space):
    def function(name, op):
        return f"func.func @{name}(%x: {T}) -> {T} {{\n%y = stablehlo.{op} %x : {T}\nreturn %y : {T} }}\n"

    (space.path / "functions.mlir").write_text(function("one", "abs") + function("two", "cholesky"))
    modules = (f"module {{ {function('main', op)} }}\n" for op in ("cholesky", "abs"))
    (space.path / "modules.mlir").write_text("".join(modules))
    result = build(space, "functions.mlir", "modules.mlir", code=1)
    [finding] = result["findings"]
    assert (finding["modules"], finding["source"]) == (["functions", "modules"], "functions.mlir:5")
    assert counts(result) == [2, 0, 2, 0]


def test_unreadable_files_are_named_with_their_line_and_the_others_run(space):
    good = shlo("abs")
    unreadable = {
        "cut": (good[: good.index(" : (tensor")].encode(), 4, "expected ':'"),
        "cut_too": (good[: good.index(" : (tensor")].encode(), 4, "expected ':'"),
        "invalid": (shlo("not").encode(), 6, "operand #0 must be"),
        "latin": (b"\n\n// caf\xe9", 3, "neither UTF-8 nor bytecode"),
        "token": (
            b"func.func @main() {\n%t = stablehlo.create_token : !stablehlo.token\nreturn }",
            2,
            "token",
        ),
        "empty": (b"", 1, "no function"),
        "damaged": (b"ML\xefR\x0dnonsense", 1, ""),
        "nested": (b"\n#a = " + b"[" * 1_000_000, 2, "limit of 256"),
        "large": (b"", 1, "limit of 256 MiB"),
        "pipe": (None, 1, "not a regular file"),
    }
    folder = space.path / "in"
    folder.mkdir()
    (folder / "good.mlir").write_text(good)
    for name, (data, _, _) in unreadable.items():
        if data is not None:
            (folder / f"{name}.mlir").write_bytes(data)
    os.mkfifo(folder / "pipe.mlir")
    os.truncate(folder / "large.mlir", 4096 * MAX_BYTES)  # sparse; reading it would take an hour
    result = build(space, "in", code=1)
    assert result["modules"]["good"] == "success"
    findings = {finding["modules"][0]: finding for finding in result["findings"]}
    assert findings.keys() == unreadable.keys()
    for name, (_, line, words) in unreadable.items():
        assert (findings[name]["kind"], result["modules"][name]) == ("trace_error", "ir_export_failed")
        assert findings[name]["message"].startswith(f"{name}.mlir:{line}: it cannot be read: ")
        assert words in findings[name]["message"]

    (folder / "invalid.mlir").write_text(shlo("negate"))
    mended = build(space, "in", code=1)
    assert mended["modules"]["invalid"] == "success"
    assert counts(mended) == [1, 10, 2, 3]
    assert not build(space, "in", code=1)["work"]["captured"]
