"""Writes a diff's page into a folder, beside the reports that it links to."""

from pathlib import Path

from ttchop.diff import html
from ttchop.diff.record import Diff
from ttchop.diff.reports import DIFF_FILE, Links, Reports, RunReport, report_in
from ttchop.errors import InputError
from ttchop.outdir.layout import safe_name
from ttchop.report.folder import write_run
from ttchop.runs.opened import OpenRun


def write_diff(diff: Diff, old: OpenRun, new: OpenRun, folder: Path) -> Reports:
    """Writes the page and both runs' output folders, and returns their pages. Its links are relative."""

    def write(side: str, opened: OpenRun) -> RunReport:
        if not opened.run.models:  # --model named one that only the other run has
            return RunReport(None, {})
        # The run's id is in the name, so that no other run's folder is replaced.
        inner = folder / safe_name(f"{side}-{opened.run.id}")
        write_run(opened.run, opened.blob, inner)
        return report_in(inner, opened.run)

    reports: Reports = {"old": write("old", old), "new": write("new", new)}
    page = folder / DIFF_FILE
    try:
        page.write_text(html.render(diff, Links(reports, folder)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {page}: {error.strerror}") from error
    return reports
