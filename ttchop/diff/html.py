"""Renders a diff as one page that loads nothing."""

from ttchop.diff import view
from ttchop.diff.record import Diff


def render(diff: Diff) -> str:
    from ttchop.report.html.bundle import render_page

    return render_page("diff.html", ["diff.css"], diff=diff, view=view, sections=view.sections(diff)).decode()
