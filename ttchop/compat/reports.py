"""Writes a report from a unique_modules.json, whether a build, the original or a user's script wrote it."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ttchop import __version__
from ttchop.errors import InputError
from ttchop.outdir.layout import RUN_FILE
from ttchop.records.run import ModelRun
from ttchop.report.render import model_files
from ttchop.runs.folders import open_folder
from ttchop.runs.original import read_original


def write_report(source: Path, name: str, path: Path | None) -> Path:
    """Writes the output file `name` to `path`, or else beside `source`, and returns where it went."""
    try:
        listed = json.loads(source.read_bytes())
        statuses = {entry["id"]: entry["status"] for entry in listed["modules"] if entry.get("status")}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{source} is not a unique_modules.json: {error!r}") from None
    folder = source.absolute().parent
    has_run = (folder / RUN_FILE).is_file() or (folder.parent / RUN_FILE).is_file()
    opened = open_folder(str(folder)) if has_run and statuses else None
    analysis = opened.run.models[0].analysis if opened else None
    # The run beside the file has more detail. It is used unless a script has changed the file's statuses.
    if opened and analysis and statuses.items() <= {unit.id: unit.status for unit in analysis.units}.items():
        files, _ = model_files(opened.run.models[0], opened.run.version, opened.blob)
    else:
        files, _ = model_files(_model_from_file(listed, source), __version__, lambda _: None)
    path = path or source.with_name(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(files[name])
    return path


def _model_from_file(listed: dict[str, Any], source: Path) -> ModelRun:
    """Returns the result that a unique_modules.json describes by itself, with no run beside it."""
    metadata = listed.get("metadata", {})
    front_end = metadata.pop("front_end", None)
    model = read_original(json.dumps(listed).encode(), str(source)).models[0]
    if front_end is None or model.analysis is None:
        return model
    # A pass of the original's was on a card. This file is not the original's, so it shows no evidence.
    toolchain = {name: str(metadata.get(name, "unknown")) for name in ("target", "plugin")}
    analysis = replace(
        model.analysis,
        toolchain=replace(model.analysis.toolchain, front_end=str(front_end), **toolchain),
        modules=tuple(replace(module, evidence=None) for module in model.analysis.modules),
        units=tuple(replace(unit, evidence=None) for unit in model.analysis.units),
    )
    return replace(model, analysis=analysis)
