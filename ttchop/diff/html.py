"""Renders a diff as one page that loads nothing."""

from ttchop.diff import view
from ttchop.diff.entry import by_places
from ttchop.diff.record import Diff
from ttchop.diff.reports import Links
from ttchop.diff.sections import sections


def render(diff: Diff, links: Links) -> str:
    from ttchop.report.html.bundle import render_page

    return render_page(
        "diff.html",
        ["diff.css"],
        diff=diff,
        view=view,
        sections=sections(diff),
        by_places=by_places,
        links=links,
    ).decode()
