"""The runtime's kernel sources are part of the target, and so of each test's key."""

import shutil

import pytest

from ttchop.deps import files
from ttchop.records.options import Options
from ttchop.targets import sfpi
from ttchop.targets.kernel_sources import PART
from ttchop.targets.resolve import resolve

RUNTIME = "third_party/tt-mlir/src/tt-mlir/third_party/tt-metal/src/tt-metal"
KERNEL = "ttnn/cpp/ttnn/operations/add/device/kernels/reader.cpp"
HEADER = "tt_metal/hw/inc/dataflow_api.h"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def checkout(tmp_path):
    for name in ("python_package/plugin/plugin.so", f"{RUNTIME}/{KERNEL}", f"{RUNTIME}/{HEADER}"):
        write(tmp_path / "checkout" / name, "one")
    (tmp_path / "checkout" / RUNTIME / "ttnn/loop").symlink_to(".")
    return tmp_path / "checkout"


@pytest.fixture
def part(store):
    def of(checkout, **environ):
        options = Options(target="mock", plugin=str(checkout / "python_package/plugin/plugin.so"))
        return resolve(options, store, environ).parts.get(PART)

    return of


@pytest.mark.parametrize(
    ("name", "counts"),
    [(KERNEL, True), (HEADER, True), ("ttnn/new.hpp", True), ("ttnn/a.py", False), ("tests/a.cpp", False)],
)
def test_an_edit_in_a_checkout(checkout, part, name, counts):
    before = part(checkout)
    write(checkout / RUNTIME / name, "two")
    assert (part(checkout) != before) == counts


def test_the_descriptors_and_the_systems_kernel_compiler_count(checkout, part, tmp_path, monkeypatch):
    monkeypatch.setattr(sfpi, "IN_SYSTEM", tmp_path / "sfpi")
    seen = [part(checkout)]
    compiler, chip = tmp_path / "sfpi" / sfpi.COMPILER, checkout / RUNTIME / "tt_metal/soc_descriptors/a.yaml"
    for path, text in [
        (compiler, "7.67"),
        (compiler, "7.87"),
        (tmp_path / "sfpi/include/a.h", ""),
        (chip, ""),
    ]:
        write(path, text)
        seen.append(part(checkout))
    assert len(set(seen)) == 5


def test_the_sources_count_wherever_they_lie(checkout, part, tmp_path):
    copy = shutil.copytree(checkout, tmp_path / "copy", symlinks=True)
    assert part(copy) == part(checkout) is not None
    write(copy / RUNTIME / KERNEL, "two")
    assert part(checkout, TT_METAL_RUNTIME_ROOT=str(copy / RUNTIME)) == part(copy) != part(checkout)
    assert part(checkout, TT_METAL_KERNEL_PATH=str(copy / RUNTIME)) != part(checkout)
    shutil.rmtree(copy / RUNTIME)
    assert part(copy) is None


def test_sources_that_have_settled_are_not_read_again(checkout, part, monkeypatch):
    def digest_file(path):
        read.append(str(path))
        return real(path)

    read, real = [], files.digest_file
    monkeypatch.setattr(files, "_YOUNG_SECONDS", -60)
    monkeypatch.setattr(files, "digest_file", digest_file)
    before = part(checkout)
    assert part(checkout) == before and read.count(str(checkout / RUNTIME / KERNEL)) == 1
    write(checkout / RUNTIME / KERNEL, "longer")
    assert part(checkout) != before
