"""Chooses IR files as the harness's --folder and --ir-file-prefix do, and names the model of each."""

import os
from pathlib import Path

from ttchop.errors import InputError
from ttchop.frontends.ir_files.files import LATE_STAGES, ir_folders, one_stage, stage_of
from ttchop.records.manifest import Manifest


def choose_files(top: str, prefix: str) -> dict[str, str]:
    """Maps the absolute path of each file under `top` that `prefix` selects to its model's name."""
    if not os.path.isdir(top):
        raise InputError(f"there is no folder {top}: give --folder=DIR or --model-path=FILE.py")
    *within, start = prefix.split("/")
    chosen = {}
    for folder, names in ir_folders(os.path.abspath(top), Manifest()):
        if (model := _model_name(Path(folder).parts, tuple(within))) is not None:
            for name in _files_to_test(folder, names, [name for name in names if name.startswith(start)]):
                chosen[os.path.join(folder, name)] = model
    return chosen


def _model_name(parts: tuple[str, ...], within: tuple[str, ...]) -> str | None:
    """Returns the name of the folder above those that the prefix names, or None if the path lacks them."""
    if not within:
        return parts[-1]
    places = (index for index in range(1, len(parts)) if parts[index : index + len(within)] == within)
    return next((parts[index - 1] for index in places), None)


def _files_to_test(folder: str, names: list[str], matched: list[str]) -> list[str]:
    """Returns the files to test, of those in a folder that the prefix matched.

    A prefix may match several stages of a dump, and one is enough. Lowered IR, such as TTIR, gives way to the
    StableHLO beside it.
    """
    matched = one_stage(folder, matched)
    lowered = [name for name in matched if stage_of(folder, name) in LATE_STAGES]
    beside = [name for name in one_stage(folder, names) if stage_of(folder, name) not in (None, *LATE_STAGES)]
    return [name for name in matched if name not in lowered] + beside if lowered and beside else matched
