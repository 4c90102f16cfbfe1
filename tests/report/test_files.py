"""The files that readers of the original tool and of tt-xla's harness expect."""

import json

from msgspec.structs import replace

from tests.report.records import MESSAGE, failing, finding, graph, run_of, tested, unit, write
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Origin

DESC = "[TensorDesc(shape=[4], data_type='f32', buffer_type=None, layout=None, grid_shape=None)]"
TOP = "module_irs/mod_000_full_model"


def load(path):
    return json.loads(path.read_text())


def properties(folder):
    report = load(folder / TOP / "mod_000_full_model_op_by_op_report.json")
    return [pair for one in report["tests"][0]["user_properties"] for pair in one.items()]


def test_the_metadata_has_the_originals_fields(out):
    assert list(load(out / "unique_modules.json")["metadata"].items())[:8] == [
        ("load_fn_name", "load_model"),
        ("model_class", "Net"),
        ("total_modules", 7),
        ("unique_modules", 7),
        ("timestamp", "2026-02-10T14:03:07.123456"),
        ("hostname", "bench"),
        ("device_arch", "Blackhole"),
        ("device_mesh", "mock, 1 chip"),
    ]


def test_a_module_has_the_originals_fields_in_its_order(out):
    root, stem, *_, suspect, _ = load(out / "unique_modules.json")["modules"]
    failed = {"op_name": "stablehlo.cbrt", "error_message": MESSAGE, "inputs": DESC, "outputs": DESC}
    assert list(suspect.items())[:13] == [
        ("id", "mod_005_suspect"),
        ("class_name", "Suspect"),
        ("module_path", "block.suspect"),
        ("parent", "block"),
        ("input_shapes", ["4"]),
        ("output_shapes", ["4"]),
        ("input_dtypes", ["float32"]),
        ("output_dtypes", ["float32"]),
        ("parameters", {"kernel_size": [3, 3], "bias": True}),
        ("occurrences", ["block.suspect"]),
        ("status", "failed"),
        ("failed_ops", [failed]),
        ("op_by_op_report_path", "module_irs/mod_005_suspect/mod_005_suspect_op_by_op_report.json"),
    ]
    assert (out / suspect["op_by_op_report_path"]).is_file()
    assert (root["parent"], root["failed_ops"]) == (None, [failed])
    assert (stem["parent"], stem["failed_ops"], stem["op_by_op_report_path"]) == (ROOT, [], None)


def test_a_modules_folder_holds_its_ir_as_far_as_it_got(out):
    def names(folder):
        return sorted(str(path.relative_to(out / folder)) for path in (out / folder).rglob("*.mlir"))

    assert names("module_irs/mod_001_stem") == [
        f"irs/{stage}_mod_001_stem_g0.mlir" for stage in ("shlo", "ttir", "ttnn")
    ]
    assert names(TOP) == ["failed_ops/0002_stablehlo_cbrt.mlir", "irs/shlo_mod_000_full_model_g0.mlir"]
    assert not (out / "module_irs/mod_002_first").exists()


def test_the_logs_have_the_originals_heads(out):
    head = "Command: ttchop build model.py\nReturn code: {}\n\n=== OUTPUT ===\n"
    run_log, op_log = ((out / TOP / name).read_text() for name in ("run.log", "op_by_op.log"))
    assert run_log.startswith(f"=== Run Log for mod_000_full_model ===\n{head.format(0)}exported ")
    assert op_log.startswith(f"=== Op-by-Op Log for mod_000_full_model ===\n{head.format(1)}")
    assert f"log of ('cbrt',)\nerror: {MESSAGE}" in op_log


def test_the_report_reads_like_the_harnesss(out):
    found = properties(out)
    ops = [value for name, value in found if name.startswith("OpTest model for: ")]
    assert [(op["op_name"], op["success"], op["error_message"]) for op in ops] == [
        ("stablehlo.abs", "True", "None"),
        ("stablehlo.negate", "True", "None"),
        ("stablehlo.cbrt", "False", MESSAGE),
    ]
    assert all(isinstance(value, str) for op in ops for value in op.values())
    assert found[0] == ("total_ops_before_filtering", 3)
    assert found[-2:] == [("successful_operations", 2), ("failed_operations", 1)]


def test_each_parsed_block_belongs_to_the_op_at_its_position(out):
    parsed = load(out / TOP / "mod_000_full_model_op_by_op_parsed.json")
    assert [list(block.values()) for block in parsed] == [
        [True, "ttnn.abs", None, None],
        [True, "ttnn.negate", None, None],
        [False, None, MESSAGE, f"error: {MESSAGE}\nnote: see current operation"],
    ]


def test_an_op_with_no_verdict_or_an_inconclusive_one_is_no_success(tmp_path):
    root = unit("mod_000_full_model", ROOT, "Net", "skipped", graph(None, ("abs", ROOT), ("negate", ROOT)))
    analysis = failing(units=(root,), tests={"abs": tested("abs", kind="inconclusive")}, findings=())
    found = properties(write(tmp_path, run_of(analysis)))
    ops = [(value["success"], value["skipped"]) for name, value in found if name.startswith("OpTest")]
    assert ops == [("False", "True")] * 2
    assert found[-2:] == [("successful_operations", 0), ("failed_operations", 0)]


def test_a_failure_with_no_program_is_a_pseudo_op(tmp_path):
    bare = finding(op=None, tests=(), stage=None, message="why")
    units = (
        unit("mod_000_full_model", ROOT, "Net", "failed", fallbacks=(Origin("stem", "aten::fmax"),)),
        unit("mod_001_suspect", "block.suspect", "Suspect", "ir_export_failed", error="Traceback\nwhy"),
    )
    findings = (
        replace(bare, id="a", kind="cpu_fallback", torch_op="aten::fmax", modules=("stem",)),
        replace(bare, id="b", kind="trace_error"),
    )
    write(tmp_path, run_of(failing(units=units, findings=findings)))
    assert [module["failed_ops"] for module in load(tmp_path / "unique_modules.json")["modules"]] == [
        [{"op_name": "aten::fmax", "error_message": "why"}],
        [{"op_name": "ERROR", "error_message": "why"}],
    ]
