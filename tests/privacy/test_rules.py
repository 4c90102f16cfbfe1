"""The rules by which a record may leave the machine."""

import re
import struct
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import ttchop
from tests.privacy.canaries import found_in, holds
from tests.report.records import BLOBS, blob, failing, hostile, mismatching, run_of, write
from tests.sim.ttnn_text import call, graph
from ttchop.config.project import project_of
from ttchop.deps.anchors import anchored, located
from ttchop.deps.ownership import SITE_ROOTS
from ttchop.privacy import gate
from ttchop.privacy.constants import call_for_others, holds_arrays, holds_numbers, with_stand_ins
from ttchop.privacy.fields import RULES
from ttchop.privacy.paths import name_only, without_local_paths
from ttchop.privacy.redact import Redactor
from ttchop.privacy.withheld import error_mark, without_quoted_values
from ttchop.records.cause import normalize_message
from ttchop.records.export import Export, Reads
from ttchop.records.manifest import Manifest
from ttchop.records.packing import pack, unpack
from ttchop.records.run import Run
from ttchop.records.verdict import Argument, AtenCall, Verdict
from ttchop.runs.codec import encode_run

SAMPLES = Path(__file__).parents[1] / "formats"
PASS = Verdict(stage="ran", evidence="ran", vetted=("numbers", "inputs"))


def records_in(info, found):
    if isinstance(info, msgspec.inspect.StructType):
        if info.cls in found:
            return found
        found.add(info.cls)
    parts = [getattr(info, name, None) for name in ("type", "item_type", "key_type", "value_type")]
    for name in ("fields", "types", "item_types"):
        parts += getattr(info, name, ())
    for part in filter(None, parts):
        records_in(part, found)
    return found


def test_each_field_of_each_record_that_can_leave_has_a_rule():
    """If this fails, decide in ttchop/privacy/fields.py what of the new field may leave the machine."""
    records = records_in(msgspec.inspect.type_info(tuple[Run, Export, Verdict]), set())
    fields = {(record.__name__, name) for record in records for name in record.__struct_fields__}
    assert fields == {(record.__name__, name) for record, rules in RULES.items() for name in rules}
    assert all(callable(getattr(Redactor, rule)) for rules in RULES.values() for rule in rules.values())


def test_a_field_without_a_rule_keeps_its_record_here(monkeypatch, capsys):
    run = encode_run(run_of(failing()))
    assert gate.entry("verdict", pack(PASS), BLOBS.get) and gate.run(run, BLOBS.get)
    monkeypatch.delitem(RULES[Verdict], "evidence")
    assert (gate.entry("verdict", pack(PASS), BLOBS.get), gate.run(run, BLOBS.get)) == (None, None)
    assert "no rule covers Verdict.evidence" in capsys.readouterr().err


def test_only_exports_and_vetted_verdicts_leave():
    assert gate.entry("build", pack(PASS), BLOBS.get) is None
    assert gate.entry("verdict", pack(replace(PASS, vetted=("inputs",))), BLOBS.get) is None
    assert gate.entry("verdict", b"not a verdict", BLOBS.get) is None


def test_every_store_is_opened_with_the_gate():
    package = Path(ttchop.__file__).parent
    opening = [path for path in package.rglob("*.py") if re.search(r"\bStore\(", path.read_text())]
    assert opening == [package / "config/store.py"]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_mismatch_leaves_with_its_values_only_if_they_were_seeded(seeded):
    message = "NaN or Inf: 2 of 4 values differ; the first is 4.07e+28, not nan. It starts at x"
    files = {"values": blob("values"), "log": blob("in /home/ann/x.cpp")}
    vetted = ("numbers", "inputs") if seeded else ("numbers",)
    copy = gate.entry(
        "verdict",
        pack(Verdict(stage="ran", kind="mismatch", message=message, vetted=vetted, **files)),
        BLOBS.get,
    )
    shared = unpack(copy.data, Verdict)
    assert (shared.values, copy.made) == ((files["values"], [b"in x.cpp"]) if seeded else (None, []))
    assert ("4.07" in shared.message) == seeded
    assert normalize_message(shared.message) == normalize_message(message)


def test_the_script_of_a_mismatch_is_seeded_and_says_so(tmp_path):
    analysis = mismatching(values=blob("CANARY"))
    tests = {
        key: replace(one, verdict=replace(one.verdict, ttnn=blob(graph(call("cbrt", ["arg0"])))))
        for key, one in analysis.tests.items()
    }
    folder = write(tmp_path, run_of(replace(analysis, tests=tests))) / "repro/mismatch-cbrt"
    assert found_in(folder, ["CANARY"]) == {}
    assert all("seeded" in (folder / name).read_text() for name in ("issue.md", "repro_ttnn.py"))
    assert msgspec.json.decode((folder / "case.json").read_bytes())["own_values"]
    write(tmp_path, gate.sharing_values(run_of(replace(analysis, tests=tests))))
    assert (folder / "repro_ttnn.npz").read_text() == "CANARY"


@pytest.mark.parametrize(
    "run",
    [run_of(hostile()), run_of(mismatching())]
    + [msgspec.json.decode(path.read_bytes(), type=Run) for path in sorted(SAMPLES.glob("*/run.json"))],
)
def test_a_copy_of_a_copy_is_the_same(run):
    copy, read = gate.redacted(run, BLOBS.get)
    assert copy != run and gate.redacted(copy, read)[0] == copy


@pytest.mark.parametrize(
    ("text", "cleared"),
    [
        (
            "constant dense<7.65432119> : tensor<32x32xf32>",
            "constant dense<5.000000e-01> : tensor<32x32xf32>",
        ),
        ("constant dense<0x4B189680> : tensor<f32>", "constant dense<5.000000e-01> : tensor<f32>"),
        ('constant dense<"0x0000803F"> : tensor<2xbf16>', "constant dense<5.000000e-01> : tensor<2xbf16>"),
        ("constant dense<[[3, 1904]]> : tensor<1x2xui32>", "constant dense<2> : tensor<1x2xui32>"),
        ("constant dense<[true, false]> : tensor<2xi1>", "constant dense<true> : tensor<2xi1>"),
        (
            'constant"() <{value = dense<1904> : tensor<i64>}>',
            'constant"() <{value = dense<2> : tensor<i64>}>',
        ),
        ("{epsilon = 9.99999974E-6 : f32}", "{epsilon = 5.000000e-01 : f32}"),
        ("stablehlo.slice %0 [0:4, 1904:1912:2] :", "stablehlo.slice %0 [0:4, 0:8:2] :"),
        ("constant dense<0xFF800000> : tensor<f32>", None),
        ("constant dense<0xFF80> : tensor<bf16>", None),
        ("constant dense<-3.40282347E+38> : tensor<f32>", None),
        ("constant dense<-2147483648> : tensor<i32>", None),
        ("(tensor<10x32x0x8xf32>) <{padding = dense<[[0, 0], [31, 0]]> : tensor<2x2xi64>}>", None),
    ],
)
def test_a_programs_numbers_get_stand_ins(text, cleared):
    assert (with_stand_ins(text), holds_numbers(text)) == (cleared or text, cleared is not None)
    assert holds_arrays(text) == bool(re.search(r'constant dense<[\["]', text))


def test_a_call_keeps_its_axes_sizes_and_torchs_words():
    def plain(*values):
        return tuple(Argument("plain", value) for value in values)

    tensor = Argument("tensor", shape=(4, 300), dtype="float32")
    call = AtenCall(
        "aten::x", "default", (tensor, Argument("float", "7.5"), *plain(-1, 300, 1904, "tanh", "hi"))
    )
    words = (*plain("tanh"), Argument("other"))
    assert call_for_others(call, True).args == (*call.args[:5], *words)
    assert call_for_others(call, False).args == (tensor, Argument("float", "0.5"), *plain(-1, 300, 2), *words)


def test_errors_of_one_cause_have_one_mark():
    first, again, other = map(error_mark, ["ValueError: bad 3", "ValueError: bad 41", "ValueError: worse"])
    assert first == again == error_mark(first) and first.startswith("ValueError: [withheld ")
    assert normalize_message(first) != normalize_message(other)
    assert without_quoted_values("the first is 1904, not -1.5e-07") == "the first is N, not N"


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("g++ -I/home/ann/include -o x", "g++ -Iinclude -o x"),
        ("PATH=/home/ann/bin:/home/ann/more", "PATH=bin:more"),
        ("file ../../home/ann/lib.py changed", "file lib.py changed"),
        ("file:///home/ann/x.py", "file://x.py"),
    ],
)
def test_a_path_is_found_wherever_it_starts(text, cleaned):
    assert without_local_paths(text) == cleaned


def test_a_subject_loses_each_of_its_folders():
    subjects = ["/home/a b/m.py::load::v1", "hf:/home/ann/net", "/home/ann/a.mlir:/home/ann/b.mlir"]
    assert list(map(name_only, subjects)) == ["m.py::load::v1", "hf:net", "a.mlir:b.mlir"]


def test_an_export_leaves_only_if_anchors_lead_to_all_that_it_read():
    paths = ["/home/ann/net/data.txt", "/home", f"{SITE_ROOTS[0]}numpy/x.py", "/etc/hosts"]
    reads = Reads(manifest=Manifest(files=dict.fromkeys(paths, "")), folder="/home/ann/net")
    copy = gate.entry("export", pack(Export(reads=anchored(reads))), BLOBS.get)
    assert b"home" not in copy.data and SITE_ROOTS[0].encode() not in copy.data
    assert located(unpack(copy.data, Export).reads, "/home/ann/net") == reads
    assert located(anchored(reads), "/home/bob/net") is None
    reads.manifest.files["/home/ann/elsewhere"] = ""
    assert gate.entry("export", pack(Export(reads=anchored(reads))), BLOBS.get) is None


def test_a_project_ends_at_its_file_or_its_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (".git", "repo/.git", "repo/a/b", "repo/suite/ttchop.toml", "loose"):
        (tmp_path / name).mkdir(parents=True)
    found = [project_of(str(tmp_path / name)) for name in ("repo/a/b", "repo/suite", "loose")]
    assert found == [str(tmp_path / name) for name in ("repo", "repo/suite", "loose")]


@pytest.mark.parametrize(
    "data", [b"7.65432119", b"7.654320e+00", b"0x40F4F033", struct.pack("<f", 7.654321), b"\xf5\x40" * 4]
)
def test_the_search_finds_a_number_in_each_form(data):
    assert holds(b"x " + data, 7.654321) and not holds(data, 1.2345678)
