"""One build as the command line does it: run it, write what was asked for, and say how it went."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ttchop.cli.flags import BuildFlags
from ttchop.cli.output import show, show_json, wants_colour
from ttchop.cli.progress import Progress
from ttchop.engine.session import Session
from ttchop.engine.state import BuildState
from ttchop.engine.suite import Built, Plan, build_run, exit_code
from ttchop.errors import InputError, ToolError
from ttchop.report import terminal
from ttchop.report.json import run_json
from ttchop.runs import OpenRun
from ttchop.text import count, one_line

if TYPE_CHECKING:
    from ttchop.diff import Diff


def build_once(
    flags: BuildFlags, plan: Plan, session: Session, progress: Progress, accounts: list[BuildState]
) -> tuple[Built, int]:
    """Also gives the exit code."""
    if flags.junit:
        _check_file(flags.junit)
    baseline = _baseline(flags.baseline, plan, session) if flags.baseline else None
    try:
        built = build_run(session, plan, accounts)
    finally:
        progress.rest()
    _write_extras(flags, built, session)
    diff, code = None, exit_code(built.run)
    if baseline:
        from ttchop.diff import compare

        diff = compare(baseline, OpenRun(built.run, session.store.get_blob))
        code = code if code > 1 else int(bool(diff.regressed))
    _print(flags, built, diff)
    return built, ToolError.exit_code if any(account.differences for account in accounts) else code


def _baseline(ref: str, plan: Plan, session: Session) -> OpenRun:
    """Opened first, as the build moves `latest` and may overwrite the folder."""
    from ttchop.runs.history import open_run

    return open_run(ref, session.store, plan.subject, [spec.name for spec in plan.specs if spec.name])


def _check_file(path: Path) -> None:
    nearest = next(one for one in (path, *path.absolute().parents) if os.path.lexists(one))
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write the file {path}")


def _write_extras(flags: BuildFlags, built: Built, session: Session) -> None:
    if flags.junit:
        from ttchop.report.junit import junit_xml

        try:
            flags.junit.parent.mkdir(parents=True, exist_ok=True)
            flags.junit.write_bytes(junit_xml(built.run))
        except OSError as error:
            raise InputError(f"cannot write {flags.junit}: {error.strerror}") from None
    if flags.dump:
        from ttchop.report.graph import dump

        dump(built.run, session.store, flags.dump)


def _print(flags: BuildFlags, built: Built, diff: "Diff | None") -> None:
    stream = sys.stderr if flags.json else sys.stdout
    colour = wants_colour(stream)
    causes, differences = _lines(built, "causes"), _lines(built, "differences")
    rechecked = sum(account.rechecked for account in built.accounts)
    blocks = []
    if flags.explain:
        blocks.append("\n".join(f"why: {cause}" for cause in causes) or "why: nothing changed")
    if flags.recheck:
        total = f"Rechecked {count(rechecked, 'hit')}: {len(differences) or 'none'} came out otherwise."
        blocks.append("\n".join([total, *(f"  {line}" for line in differences)]))
    if flags.profile:
        blocks.append(terminal.profile(built.run, built.accounts[-1].seconds.get("report", 0.0)))
    blocks.append(terminal.render(built.run, built.folder, colour))
    result = run_json(built.run) if flags.json else {}
    if flags.json and not built.run.suite:  # a run is saved before its report is written
        result["seconds"] = built.accounts[0].seconds
    result |= {"folder": str(built.folder), "explain": causes}
    if flags.recheck:
        result["recheck"] = {"checked": rechecked, "differences": differences}
    if diff:
        from ttchop.diff.json import as_json
        from ttchop.diff.terminal import render

        blocks.append(render(diff, colour))
        result["diff"] = as_json(diff)
    show("\n\n".join(blocks), stream)
    if flags.json:
        show_json(result)


def _lines(built: Built, field: str) -> list[str]:
    pairs = zip(built.run.models, built.accounts, strict=True)
    lines = (
        f"{model.name}: " * built.run.suite + line for model, one in pairs for line in getattr(one, field)
    )
    return list(dict.fromkeys(map(one_line, lines)))
