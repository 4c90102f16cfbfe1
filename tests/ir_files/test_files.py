"""Which files of a folder are taken, under what names, and how they are decoded."""

import codecs
import os

import pytest

from tests.ir_files.dumps import shlo, ttir, write_dump
from ttchop.errors import InputError
from ttchop.frontends.ir_files.files import find_files, name_parts, read_file
from ttchop.ir.text import UnreadableError
from ttchop.records.manifest import Manifest


def found(folder):
    paths, _ = find_files([str(folder)], Manifest())
    return [".".join(name_parts(os.path.relpath(path, folder))) for path in paths]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_dump_gives_each_graph_once(tmp_path):
    write_dump(tmp_path / "whole", "abs")
    write_dump(tmp_path / "lowered", "abs", [ttir])
    write_dump(tmp_path / "stopped", "abs", [shlo])
    touch(
        tmp_path, "stopped/irs/vhlo_net_g0_1770000000000.mlir", "stopped/irs/vhlo_net_g1_1770000000009.mlir"
    )
    assert found(tmp_path) == [
        "lowered.irs.ttir_net_g0",
        "stopped.irs.vhlo_net_g0",
        "stopped.irs.vhlo_net_g1",
        "whole.irs.shlo_net_g0",
    ]


def test_other_files_are_not_taken_for_stages(tmp_path):
    touch(tmp_path, "shlo_a1.mlir", "vhlo_b2.mlir", "v1.2.mlirbc", "notes.txt", "._a.mlir", ".git/a.mlir")
    assert found(tmp_path) == ["shlo_a1", "v1_2", "vhlo_b2"]


def test_links_are_followed_once(tmp_path):
    touch(tmp_path, "elsewhere/a.mlir", "top/b.mlir")
    (tmp_path / "top/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "top/loop").symlink_to(tmp_path / "top")
    assert found(tmp_path / "top") == ["b", "link.a"]


def test_an_output_folder_gives_its_modules_graphs_alone(tmp_path):
    unit = "module_irs/mod_000_net"
    touch(tmp_path, "unique_modules.json", "repro/a/ttir.mlir", f"{unit}/failed_ops/0000_add.mlir")
    touch(tmp_path, f"{unit}/irs/shlo_mod_000_net_g0.mlir", f"{unit}/irs/ttir_mod_000_net_g0.mlir")
    assert found(tmp_path) == ["module_irs.mod_000_net.irs.shlo_mod_000_net_g0"]


@pytest.mark.parametrize(("name", "message"), [("a.txt", "no file ending in"), ("\udcff.mlir", "not UTF-8")])
def test_a_folder_that_cannot_serve_is_bad_input(tmp_path, name, message):
    touch(tmp_path, name)
    with pytest.raises(InputError, match=message):
        found(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a.mlir").write_bytes("// café\r\nmodule {}\r\n".encode(encoding))
    assert read_file(str(tmp_path / "a.mlir")) == "// café\nmodule {}\n"


@pytest.mark.parametrize(
    "data",
    [
        b"\n\n\xe9 ",
        codecs.BOM_UTF8 + b"\n\n\xe9 ",
        "\u010a\n\n\udc00 ".encode("utf-16", "surrogatepass"),  # the first letter has a newline's byte
    ],
)
def test_text_that_cannot_be_decoded_is_refused_with_its_line(tmp_path, data):
    (tmp_path / "a.mlir").write_bytes(data)
    with pytest.raises(UnreadableError, match="neither UTF-8 nor bytecode") as refusal:
        read_file(str(tmp_path / "a.mlir"))
    assert refusal.value.line == 3
