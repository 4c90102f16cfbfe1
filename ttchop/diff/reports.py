"""Finds the reports of a diff's two runs on disk, and makes links to what they hold."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from ttchop.diff.entry import Address, Side
from ttchop.outdir import layout
from ttchop.records.run import Run
from ttchop.runs.history import is_latest
from ttchop.runs.opened import OpenRun

DIFF_FILE = "diff.html"
# A run.json can be tens of megabytes, and its id is its second field.
_HEAD_BYTES = 100


class ModelPage(NamedTuple):
    """A model's page, with the modules and findings that it can open."""

    file: Path
    modules: frozenset[str]
    findings: frozenset[str]


class RunReport(NamedTuple):
    """The pages of one run that exist."""

    front: Path | None  # a suite's index, or a lone model's page
    models: dict[str, ModelPage]


Reports = dict[Side, RunReport]


def find_report(opened: OpenRun) -> RunReport:
    """Returns the pages of the folder that a run was opened from, or of one nearby that holds it."""
    folder = _named_folder(opened.name) or _nearby_folder(opened.run)
    return report_in(folder, opened.run) if folder else RunReport(None, {})


def _named_folder(name: str) -> Path | None:
    """Returns the output folder that the name of a run stands for, if it stands for one."""
    path = Path(name)
    marks = (layout.RUN_FILE, layout.MODULES_FILE)
    folder = path.parent if path.name in marks and os.path.isfile(path) else path
    return folder if not is_latest(name) and any(os.path.isfile(folder / mark) for mark in marks) else None


def _nearby_folder(run: Run) -> Path | None:
    """Returns a sub-folder of the current one that holds a saved run. A run does not record its folder."""
    for file in sorted(Path().glob(f"*/{layout.RUN_FILE}")):
        if os.path.isfile(file):
            with suppress(OSError), file.open("rb") as stream:
                if f'"{run.id}"'.encode() in stream.read(_HEAD_BYTES):
                    return file.parent
    return None


def report_in(folder: Path, run: Run) -> RunReport:
    """Returns the pages that a run's output folder has."""
    models = {}
    for model, name in zip(run.models, layout.model_folders(run), strict=True):
        file = folder / name / layout.PAGE_FILE
        # A model without a result may still have the page of an earlier run.
        if model.analysis and os.path.isfile(file):
            modules = frozenset(module.path for module in model.analysis.modules)
            findings = frozenset(finding.id for finding in model.analysis.findings)
            # The original ttchop's own page has no addresses.
            foreign = model.analysis.front_end_info.original and not os.path.isfile(folder / layout.RUN_FILE)
            models[model.name] = (
                ModelPage(file, frozenset(), frozenset()) if foreign else ModelPage(file, modules, findings)
            )
    if not run.suite:
        return RunReport(next((page.file for page in models.values()), None), models)
    index = folder / layout.INDEX_FILE
    return RunReport(index if os.path.isfile(index) else None, models)


class Links:
    """Makes the links of a page in the folder `base`. If that is not known, they are absolute."""

    def __init__(self, reports: Reports, base: Path | None) -> None:
        self._reports = reports
        self._base = base
        self._urls: dict[Path, str] = {}

    def to_run(self, side: Side) -> str | None:
        front = self._reports[side].front
        return self._url(front) if front else None

    def to(self, address: Address | None) -> str | None:
        """Returns the link to an address, or None if no report holds it."""
        page = self._reports[address.side].models.get(address.model) if address else None
        if address is None or page is None:
            return None
        if address.finding is not None:
            kind, name, held = "finding", address.finding, page.findings
        elif address.module is not None:
            kind, name, held = "module", address.module, page.modules
        else:
            return self._url(page.file)
        fragment = urlencode({kind: name}, quote_via=quote, errors="replace")
        return f"{self._url(page.file)}#{fragment}" if name in held else None

    def _url(self, file: Path) -> str:
        if file not in self._urls:
            real = file.parent.resolve() / file.name
            self._urls[file] = (
                quote(os.fsencode(os.path.relpath(real, self._base.resolve())))
                if self._base
                else real.as_uri()
            )
        return self._urls[file]
