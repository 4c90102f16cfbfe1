"""Folders that the original ttchop wrote."""

import json

import pytest

from tests.runs.samples import CBRT, net, save, ttchop

REFUSED = {"op_name": "ttir.cbrt", "error_message": "Last step successfully finished: GENERATED_TTIR."}


def group(path, status, *failed_ops, copies=(), shapes=("1x4",)):
    return {
        "id": f"mod_000_{path}",
        "class_name": "Net" if path in ("full_model", "(root)") else path.upper(),
        "module_path": path,
        "parent": None,
        "input_shapes": shapes,
        "output_shapes": shapes,
        "input_dtypes": ["float32"],
        "output_dtypes": ["float32"],
        "parameters": {"bias": True},
        "occurrences": [path, *copies],
        "status": status,
        "failed_ops": [op | {"inputs": "[]", "outputs": "[]"} for op in failed_ops],
        "op_by_op_report_path": None,
    }


@pytest.fixture
def original(store, tmp_path):
    def write(name, *groups):
        metadata = {"model_class": "Net", "device_arch": "Wormhole B0", "timestamp": "2026-02-10T14:03:07.1"}
        (tmp_path / name).mkdir()
        (tmp_path / name / "unique_modules.json").write_text(
            json.dumps({"metadata": metadata, "modules": groups})
        )

    write(
        "good", group("(root)", "success"), group("a", "inherited_success"), group("b", "inherited_success")
    )
    write("bad", group("full_model", "failed", REFUSED), group("a", "success"), group("b", "failed", REFUSED))
    return write


def owners(entries):
    return [entry["modules"] for entry in entries]


def test_root_is_an_ordinary_name_in_its_files(original):
    original("named", group("", "failed", REFUSED), group("root", "failed", REFUSED))
    assert owners(ttchop("diff", "good", "named", "--json").json()["regressed"]) == [["root"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_its_file_reads_the_same_from_windows(original, tmp_path, encoding):
    file = tmp_path / "bad/unique_modules.json"
    file.write_text(file.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert owners(ttchop("diff", "good", "bad", "--json").json()["regressed"]) == [["b"]]


def test_two_of_its_folders_show_a_regression_and_a_fix(original):
    done = ttchop("diff", "good", "bad", "--json")
    assert done.code == 1
    assert [(one["kind"], one["op"], one["modules"]) for one in done.json()["regressed"]] == [
        ("unsupported", "ttir.cbrt", ["b"])
    ]
    assert owners(ttchop("diff", "bad", "good", "--json").json()["fixed"]) == [["b"]]
    assert "Cause: not recorded" in ttchop("diff", "good", "bad").out


def test_against_a_new_run_failures_match_by_module(original, store):
    save(store, 1, net({"a": "A", "b": ("B", CBRT)}))
    same = ttchop("diff", "bad", "latest", "--json").json()
    assert (same["regressed"], same["fixed"], same["unchanged"]) == ([], [], 1)
    assert same["causes"] == ["toolchain", "target"]
    assert owners(ttchop("diff", "good", "latest", "--json").json()["regressed"]) == [["b"]]


def test_its_pass_does_not_fix_what_this_ttchop_found(original, store):
    save(store, 1, net({"a": "A", "b": ("B", CBRT)}))
    found = ttchop("diff", "latest", "good", "--json").json()
    assert (found["fixed"], owners(found["untested"])) == ([], [["b"]])


def test_a_timeout_or_a_module_that_was_never_called_is_no_fix(original):
    timeout = {"op_name": "TIMEOUT", "error_message": "30min"}
    original(
        "late", group("full_model", "failed", timeout), group("a", "success"), group("b", "failed", timeout)
    )
    original(
        "idle",
        group("full_model", "success"),
        group("a", "success"),
        group("b", "inherited_success", shapes=()),
    )
    late, idle = (ttchop("diff", "bad", name, "--json").json() for name in ("late", "idle"))
    assert (late["fixed"], owners(late["changed"])) == ([], [["b"]])
    assert (idle["fixed"], owners(idle["untested"])) == ([], [["b"]])


@pytest.mark.parametrize("text", ["", "{", "[]", '{"modules": []}', '{"modules": [{"module_path": 3}]}'])
def test_a_damaged_one_is_named(original, tmp_path, text):
    (tmp_path / "bad" / "unique_modules.json").write_text(text)
    done = ttchop("diff", "good", "bad")
    assert (done.code, "bad/unique_modules.json is damaged" in done.err) == (2, True)


def test_its_own_page_is_linked_without_addresses_and_a_written_one_with_them(original, tmp_path):
    (tmp_path / "bad/analysis_report.html").touch()
    page = ttchop("diff", "good", "bad", "--format", "html").out
    assert ('bad/analysis_report.html"' in page, ".html#" in page) == (True, False)
    assert ttchop("diff", "good", "bad", "--dir", "changes").code == 1
    assert "/analysis_report.html#module=b" in (tmp_path / "changes/diff.html").read_text()
