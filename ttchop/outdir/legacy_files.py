"""Finds the files that may be replaced in a folder with no manifest.

Such a folder is the original ttchop's, or one of ours that lost its manifest.
"""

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
    r"|issue\.md|toolchain\.log|workaround\.py|repro_ttnn\.npz|plugin_script\.txt)"
)


class _MetadataShape(Struct):
    """The fields by which the `metadata` of a unique_modules.json is recognised."""

    model_class: str
    total_modules: int


class _ModulesShape(Struct):
    """The fields by which a unique_modules.json of either tool is recognised."""

    metadata: _MetadataShape
    modules: list[msgspec.Raw]


class _ModelShape(Struct):
    """The field of a model in run.json that names its folder."""

    name: str


class _RunShape(Struct):
    """The fields by which a run.json of any format is recognised."""

    id: str
    subject: str
    models: list[_ModelShape]
    suite: bool = False


def adoptable(folder: Path) -> set[str]:
    """Returns the paths that either tool wrote, going by their names and the records beside them."""
    run = _decode(folder, RUN_FILE, _RunShape)
    found = _model_files(folder, ours=run is not None)
    if run is not None:
        found.add(RUN_FILE)
    if isinstance(run, _RunShape) and run.suite:
        found |= {SUMMARY_FILE, INDEX_FILE}
        for child in folder.iterdir():
            if child.name in {model.name for model in run.models} and not child.is_symlink():
                paths = {SUMMARY_FILE} | _model_files(child, ours=True)
                found |= {f"{child.name}/{path}" for path in paths}
    return found


def _model_files(folder: Path, *, ours: bool) -> set[str]:
    """Returns the paths in one model's folder that the original writes, and with `ours` those that we add."""
    if _decode(folder, MODULES_FILE, _ModulesShape) is None:
        return set()
    paths = os.listdir(folder)
    for top in (folder / "module_irs", folder / "repro"):
        if not top.is_symlink():
            for parent, _, names in os.walk(top):
                paths += [os.path.relpath(f"{parent}/{name}", folder) for name in names]
    return {path for path in paths if _ORIGINAL.fullmatch(path) or (ours and _OURS.fullmatch(path))}


def _decode(folder: Path, path: str, shape: type[Struct]) -> Struct | None:
    """Returns a JSON file of the folder as `shape`, or None if it is missing or is something else."""
    try:
        return msgspec.json.decode(read_inside(folder, path) or b"", type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
