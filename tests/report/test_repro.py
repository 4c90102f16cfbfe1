"""A finding's reproducer."""

import ast
import os
import subprocess

import msgspec
import pytest
from msgspec.structs import replace

from tests.report.records import (
    BLOBS,
    HOSTILE,
    MESSAGE,
    blob,
    failing,
    finding,
    hostile,
    run_of,
    stablehlo,
    tested,
    write,
)
from ttchop.records.case import Case
from ttchop.records.options import Options
from ttchop.records.verdict import Argument, AtenCall

TENSOR = Argument("tensor", shape=(2, 3), dtype="bfloat16")


def repro(folder, analysis):
    (found,) = (write(folder, run_of(analysis)) / "repro").iterdir()
    return found


def test_it_holds_all_that_a_ticket_needs(tmp_path):
    folder = repro(tmp_path, failing())
    names = ["case.json", "issue.md", "repro_torch.py", "stablehlo.mlir", "toolchain.log", "ttmlir-opt.sh"]
    assert sorted(os.listdir(folder)) == names
    case = msgspec.json.decode((folder / "case.json").read_bytes(), type=Case)
    assert (case.kind, case.message, case.program) == (
        "unsupported",
        MESSAGE,
        failing().tests["cbrt"].program,
    )
    issue = (folder / "issue.md").read_text()
    for part in [
        f"# `stablehlo.cbrt` (`aten::cbrt`): {MESSAGE}\n",
        (folder / "stablehlo.mlir").read_text(),
        "ttmlir-opt --stablehlo-pipeline --stablehlo-to-ttir-pipeline stablehlo.mlir",
        "ttchop build model.py",
        "| Target | mock |",
        "| Plugin | jax-tt-plugin 0.1.3 (community build) |",
        "| torch | `2.9.0` |",
    ]:
        assert part in issue


def test_tt_mlir_gets_the_program_without_its_markers(tmp_path):
    test = tested("abs", "cbrt", kind="unsupported")
    marker = "%0 = stablehlo.custom_call @tt.mark_argument(%arg0) {} : (tensor<4xf32>) -> tensor<4xf32>"
    lines = stablehlo("abs", "cbrt").split("\n")
    lines[2] = marker
    marked = replace(test, program=replace(test.program, text=blob("\n".join(lines))))
    folder = repro(tmp_path, failing(tests={"cbrt": marked}))
    lines[2:4] = ["", "    %1 = stablehlo.cbrt %arg0 : tensor<4xf32>"]
    assert (folder / "stablehlo_unmarked.mlir").read_text().split("\n") == lines
    assert "stablehlo_unmarked.mlir" in (folder / "ttmlir-opt.sh").read_text()


def test_a_runtime_failure_has_every_level_and_the_commands_for_a_card(tmp_path):
    analysis = failing(
        tests={"cbrt": tested("cbrt", kind="runtime_error")},
        findings=(finding(kind="runtime_error", ttnn_script=blob("import ttnn\n")),),
        options=Options(
            compile_options={"optimization_level": "1", "enable_trace": "on", "math_fidelity": "ttnn_default"}
        ),
    )
    folder = repro(tmp_path, analysis)
    assert {"ttir.mlir", "ttnn.mlir", "plugin_script.txt"} <= set(os.listdir(folder))
    assert not (folder / "repro_ttnn.py").exists()  # no stored text is a script
    script = (folder / "ttmlir-opt.sh").read_text()
    assert 'optimization-level=1 enable-trace=true compute-cfg-math-fidelity=undefined" ttir.mlir' in script
    assert script.endswith("ttrt run out.ttnn\n")


def test_a_graph_is_reproduced_by_its_shrunk_chain(tmp_path):
    chain = tested("negate", "cbrt", kind="unsupported", whole=True)
    found = finding(op="graph", tests=("root",), shrunk="chain", aten=None)
    folder = repro(tmp_path, failing(tests=failing().tests | {"chain": chain}, findings=(found,)))
    assert (folder / "stablehlo.mlir").read_bytes() == BLOBS[chain.program.text]
    assert "This is a short chain" in (folder / "issue.md").read_text()


def test_the_issue_fits_in_a_github_issue(tmp_path):
    long = "x" * 100_000
    test = tested("cbrt", kind="unsupported")
    program = replace(test.program, text=blob(long), attributes=long, inputs=test.program.inputs * 5000)
    analysis = failing(tests={"cbrt": replace(test, program=program)}, findings=(finding(message=long),))
    assert len((repro(tmp_path, analysis) / "issue.md").read_text()) < 65_536


def test_the_script_makes_the_recorded_call(tmp_path):
    args = (Argument("list", items=(TENSOR, TENSOR)), Argument("plain", HOSTILE), Argument("float", "-inf"))
    kwargs = {"dtype": Argument("torch", "int64"), "from": Argument("plain"), "device": Argument("device")}
    call = AtenCall("aten::random", "from", args, kwargs)
    analysis = failing(findings=(finding(aten=call),), options=Options(share_values=True))
    script = (repro(tmp_path, analysis) / "repro_torch.py").read_text()
    (function,) = [node for node in ast.parse(script).body if getattr(node, "name", "") == "call"]
    assert ast.unparse(function.body) == (
        f"return getattr(torch.ops.aten.random, 'from')([x0, x1], {HOSTILE!r}, float('-inf'), "
        "dtype=torch.int64, **{'from': None}, device=device)"
    )
    assert "import ttchop" not in script


@pytest.mark.parametrize(
    "call",
    [
        AtenCall("aten::abs(); print(1) #", "default"),
        AtenCall("aten::abs", "__class__"),
        AtenCall("aten::from_file", "default"),
        AtenCall("mine::op", "default"),
        AtenCall("aten::abs", "default", (Argument("other"),)),
        AtenCall("aten::abs", "default", (Argument("torch", "load"),)),
        AtenCall("aten::abs", "default", (Argument("float", "print(1)"),)),
        AtenCall("aten::abs", "default", (replace(TENSOR, dtype="float32; print(1)"),)),
        AtenCall("aten::abs", "default", (), {"a=print(1), b": TENSOR}),
    ],
)
def test_a_record_cannot_put_code_in_the_script(tmp_path, call):
    folder = repro(tmp_path, failing(findings=(finding(aten=call),), options=Options(share_values=True)))
    assert not (folder / "repro_torch.py").exists()
    assert "There is no PyTorch script: " in (folder / "issue.md").read_text()


def test_hostile_text_leaves_the_scripts_valid(tmp_path):
    folder = repro(tmp_path, hostile())
    ast.parse((folder / "repro_torch.py").read_text())
    subprocess.run(["sh", "-n", folder / "ttmlir-opt.sh"], check=True)
    assert "$(id)" not in (folder / "ttmlir-opt.sh").read_text()


def test_the_script_allocates_nothing_beyond_the_host_budget(tmp_path):
    huge = AtenCall("aten::abs", "default", (replace(TENSOR, shape=(2**20, 2**15)),))
    folder = repro(tmp_path, failing(findings=(finding(aten=huge),)))
    assert "There is no PyTorch script: its inputs take 64.0 GiB" in (folder / "issue.md").read_text()


def test_the_recipe_holds_no_path_of_the_build(tmp_path):
    options = Options(plugin="/home/me/libtt.so", depends=("/home/me/weights",))
    assert "/home/me" not in (repro(tmp_path, failing(options=options)) / "case.json").read_text()


def test_a_backtrace_is_given_once_and_without_folders(tmp_path):
    frames = [
        "/home/me/libtt.so(+0x1a)",
        "/lib/libc.so.6(+0x2)",
        "/home/me/libtt.so(run+0x3)",
        "bin/python(+0x4)",
    ]
    trace = "backtrace:\n" + "".join(f" --- {frame} [0x7f00]\n" for frame in frames)
    issue = (
        repro(tmp_path, failing(findings=(finding(trace=trace + trace[:-12] + "..."),))) / "issue.md"
    ).read_text()
    tidied = " --- libtt.so(+0x1a)\n --- libc.so.6(+0x2)\n --- libtt.so(run+0x3)\n --- (1 more, in Python)\n"
    assert f"backtrace:\n{tidied}backtrace:\n --- (as above)\n...\n" in issue
