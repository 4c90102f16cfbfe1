"""Which files may be replaced in a folder with no manifest: the original tool's, or ours that lost it."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from ttchop.outdir.layout import INDEX_FILE, MODULES_FILE, RUN_FILE, SUMMARY_FILE
from ttchop.outdir.manifest import read_inside

_ORIGINAL = re.compile(
    r"unique_modules\.json|summary\.md|analysis_report\.html"
    r"|module_irs/(mod_\d+\w*)/(run\.log|op_by_op\.log|\1_op_by_op_(report|parsed)\.json"
    r"|irs/(vhlo|shlo|ttir|ttnn)_[^/]*\.mlir|failed_ops/\d+_[^/]*\.mlir|fb_[^/]*\.ttnn)"
)
_OURS = re.compile(
    r"blobs\.zip|module_irs/mod_\d+\w*/aten\.txt"
    r"|repro/[^/]+/(case\.json|(stablehlo(_unmarked)?|ttir|ttnn)\.mlir|repro_(torch|ttnn)\.py|ttmlir-opt\.sh"
    r"|issue\.md|toolchain\.log)"
)


class _Metadata(Struct):
    model_class: str
    total_modules: int


class _Modules(Struct):
    metadata: _Metadata
    modules: list[msgspec.Raw]


class _Model(Struct):
    name: str


class _Run(Struct):
    id: str
    subject: str
    models: list[_Model]
    suite: bool = False


def adoptable(folder: Path) -> set[str]:
    """The paths that one of the two tools wrote, judged by their names and the records beside them."""
    run = _decode(folder, RUN_FILE, _Run)
    found = _model_files(folder, ours=run is not None)
    if run is not None:
        found.add(RUN_FILE)
    if isinstance(run, _Run) and run.suite:
        found |= {SUMMARY_FILE, INDEX_FILE}
        for child in folder.iterdir():
            if child.name in {model.name for model in run.models} and not child.is_symlink():
                paths = {SUMMARY_FILE} | _model_files(child, ours=True)
                found |= {f"{child.name}/{path}" for path in paths}
    return found


def _model_files(folder: Path, *, ours: bool) -> set[str]:
    if _decode(folder, MODULES_FILE, _Modules) is None:
        return set()
    paths = os.listdir(folder)
    for top in (folder / "module_irs", folder / "repro"):
        if not top.is_symlink():
            for parent, _, names in os.walk(top):
                paths += [os.path.relpath(f"{parent}/{name}", folder) for name in names]
    return {path for path in paths if _ORIGINAL.fullmatch(path) or (ours and _OURS.fullmatch(path))}


def _decode(folder: Path, path: str, shape: type[Struct]) -> Struct | None:
    try:
        return msgspec.json.decode(read_inside(folder, path) or b"", type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
