"""What a write does to the folder: it keeps what is current, and touches only what ttchop wrote."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.report.records import BLOBS, contents, failing, finding, model, passing, run_of, write
from ttchop.errors import InputError, ToolError
from ttchop.outdir.manifest import read_blob
from ttchop.report.folder import check_folder, write_run
from ttchop.runs.codec import encode_run

IR = "module_irs/mod_001_stem/irs/ttir_mod_001_stem_g0.mlir"
ISSUE = "repro/unsupported-cbrt/issue.md"


def inodes(folder):
    return {name: (folder / name).stat().st_ino for name in contents(folder)}


def rewritten(folder, run):
    """The files that a write replaces, and how many blobs it reads."""
    before, read = inodes(folder), []
    write_run(run, lambda name: read.append(name) or BLOBS[name], folder)
    return {name for name, inode in inodes(folder).items() if before.get(name) != inode}, len(read)


def test_a_folder_equals_a_fresh_one_whatever_it_held_before(tmp_path):
    runs = [run_of(failing()), run_of(model(passing(), "a"), model(failing(), "b")), run_of(passing())]
    for number, run in enumerate([*runs, runs[0]]):
        reused = write(tmp_path / "reused", run)
        assert contents(reused) == contents(write(tmp_path / str(number), run))
        assert all(any(path.iterdir()) for path in reused.rglob("*") if path.is_dir())


def test_the_same_result_rewrites_only_the_run(out):
    assert rewritten(out, run_of(failing(), id="20260211-000000-ffffff")) == ({"run.json"}, 0)


def test_the_same_result_loads_no_renderer(out):
    code = f"""
import pathlib, sys
from ttchop.report.folder import check_folder, write_run
from ttchop.runs.codec import decode_run
out = pathlib.Path({str(out)!r})
check_folder(out)
write_run(decode_run((out / "run.json").read_bytes(), ""), None, out)
print([name for name in ("jinja2", "ttchop.report.render", "torch") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_suite_rewrites_only_the_model_that_changed(tmp_path):
    write(tmp_path, run_of(model(failing(), "a"), model(failing(), "b")))
    changed, _ = rewritten(tmp_path, run_of(model(failing(), "a"), model(passing(), "b")))
    assert {name.split("/")[0] for name in changed} == {
        "b",
        "run.json",
        "summary.md",
        "index.html",
        "ttchop_manifest.json",
    }


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_damaged_file_is_written_again(out, damage):
    whole = contents(out)
    damage(out / IR)
    assert contents(write(out, run_of(failing()))) == whole


@pytest.mark.parametrize("left", [None, b"{", b"[]"])
def test_a_folder_that_lost_its_manifest_is_still_ours(out, tmp_path, left):
    (out / "ttchop_manifest.json").unlink()
    if left:
        (out / "ttchop_manifest.json").write_bytes(left)
    assert contents(write(out, run_of(passing()))) == contents(write(tmp_path / "new", run_of(passing())))


@pytest.mark.parametrize("name", ["workaround.py", "repro_ttnn.npz", "plugin_script.txt"])
def test_each_file_of_a_reproducer_is_ours_without_the_manifest(out, name):
    (out / ISSUE).with_name(name).write_text("from an earlier build")
    (out / "ttchop_manifest.json").unlink()
    assert not (write(out, run_of(passing())) / "repro").exists()


def test_the_users_files_stay(out):
    mine = ["notes.txt", "module_irs/mod_005_suspect/irs/ttir_mine.mlir", "repro/unsupported-cbrt/fix.patch"]
    for name in mine:
        (out / name).write_text("mine")
    write(out, run_of(passing()))
    assert [(out / name).read_text() for name in mine] == ["mine"] * 3
    assert os.listdir(out / "repro/unsupported-cbrt") == ["fix.patch"]


def test_an_edited_file_that_is_out_of_date_stays(out, capsys):
    (out / ISSUE).write_text("my draft")
    write(out, run_of(passing()))
    assert (out / ISSUE).read_text() == "my draft"
    assert "it was edited, so it stays" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["summary.md", "run.json", "analysis_report.html", "module_irs"])
def test_a_file_that_is_not_ours_is_refused_before_the_build(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for step in (check_folder, lambda folder: write(folder, run_of(failing()))):
        with pytest.raises(InputError, match=f"{name} .* will not replace it"):
            step(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_nothing_is_written_or_removed_through_a_link(out, tmp_path):
    (out / "repro").rename(tmp_path / "moved")
    (out / "repro").symlink_to(tmp_path / "moved")
    moved = contents(tmp_path / "moved")
    with pytest.raises(InputError, match="repro is a link"):
        write(out, run_of(failing()))
    write(out, run_of(passing()))
    assert contents(tmp_path / "moved") == moved


def test_a_manifest_cannot_reach_outside_its_folder(out, tmp_path):
    outside = tmp_path / "outside.mlir"
    outside.write_bytes((out / IR).read_bytes())
    manifest = json.loads((out / "ttchop_manifest.json").read_text())
    files = manifest["sections"][""]["files"]
    files |= {"../outside.mlir": files[IR], str(outside): files[IR]}
    (out / "ttchop_manifest.json").write_text(json.dumps(manifest))
    write(out, run_of(passing()))
    assert outside.exists()


def test_names_from_a_record_stay_inside_and_apart(tmp_path):
    names = ["../up", "/abs", "a/b", "a_b", "Net", "net", "run.json", ".hidden", "x" * 300]
    analysis = failing(findings=(finding(id="../../../escape"),))
    run = run_of(model(analysis, names[0]), *(model(None, name, error="no") for name in names[1:]))
    out = write(tmp_path / "deep" / "out", run)
    assert len(contents(tmp_path)) == len(contents(out))
    assert len({path.parent.name.lower() for path in out.glob("*/summary.md")}) == len(names)
    assert not list(out.rglob(".*"))


def test_the_original_tools_folder_is_taken_over(tmp_path):
    metadata = {"model_class": "Net", "total_modules": 1}
    (tmp_path / "unique_modules.json").write_text(json.dumps({"metadata": metadata, "modules": []}))
    irs = tmp_path / "module_irs/mod_001_stem/irs"
    irs.mkdir(parents=True)
    for path in (tmp_path / "summary.md", irs / "ttir_mod_001_stem_g0_1770000000000.mlir", irs / "mine.txt"):
        path.write_text("old")
    check_folder(tmp_path)
    left = [name for name, data in contents(write(tmp_path, run_of(passing()))).items() if data == b"old"]
    assert left == ["module_irs/mod_001_stem/irs/mine.txt"]


def test_a_full_disk_leaves_the_previous_output_whole(out, monkeypatch):
    before, room, real = contents(out), iter(range(4)), Path.write_bytes

    def write_bytes(path, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(ToolError, match="No space left"):
        write(out, run_of(passing()))
    assert contents(out) == before


@pytest.mark.parametrize("moves", [0, 1, 5, 15])
def test_the_next_write_clears_up_after_one_that_was_cut_short(tmp_path, monkeypatch, moves):
    out = write(tmp_path / "out", run_of(passing()))
    before, allowed, real = contents(out), iter(range(moves)), Path.replace

    def replace(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        write(out, run_of(failing()))
    assert contents(write(out, run_of(passing()))) == before


def test_writers_take_turns(tmp_path):
    runs = [run_of(failing()), run_of(passing())]
    wholes = [contents(write(tmp_path / str(number), run)) for number, run in enumerate(runs)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: write(tmp_path / "out", run), runs * 3))
    assert contents(tmp_path / "out") in wholes


def test_a_folder_holds_every_blob_of_its_run(out):
    wanted = run_of(failing()).blobs()
    assert {name: read_blob(out, name) for name in wanted} == {name: BLOBS[name] for name in wanted}
    assert (out / "run.json").read_bytes() == encode_run(run_of(failing()))


def test_a_changed_file_is_no_blob(out):
    (out / IR).write_text("edited")
    assert read_blob(out, failing().tests["stem"].verdict.ttir) is None


def test_a_lost_blob_costs_a_warning_until_it_is_back(out, tmp_path, capsys):
    lost = failing().tests["stem"].verdict.ttir
    write_run(run_of(failing()), lambda name: None if name == lost else BLOBS[name], tmp_path / "new")
    assert "lacks 1 of its IR and log files" in capsys.readouterr().err
    assert set(contents(out)) - set(contents(tmp_path / "new")) == {IR}
    assert contents(write(tmp_path / "new", run_of(failing()))) == contents(out)


def test_a_newer_folder_is_left_alone(out):
    (out / "ttchop_manifest.json").write_text('{"format": 2, "sections": 7}')
    with pytest.raises(InputError, match="written by a newer ttchop"):
        check_folder(out)


def test_a_bad_place_is_refused_and_a_good_one_is_not_made(tmp_path):
    (tmp_path / "file").touch()
    check_folder(tmp_path / "a" / "b")
    with pytest.raises(InputError, match="file is not a folder"):
        check_folder(tmp_path / "file" / "out")
    with pytest.raises(InputError, match="too long"):
        check_folder(tmp_path / ("x" * 300))
    assert os.listdir(tmp_path) == ["file"]
