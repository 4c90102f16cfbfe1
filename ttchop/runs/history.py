"""Saves runs, and finds them again by id, tag, `latest~N` or output folder."""

import os
import re
from collections.abc import Iterable, Sequence

from ttchop.errors import InputError
from ttchop.records.run import Run
from ttchop.records.run_summary import encode_summary
from ttchop.runs.codec import decode_run, encode_run
from ttchop.runs.index import RunSummary, list_runs
from ttchop.runs.opened import OpenRun
from ttchop.text import count
from ttchop_cache import Store, StoreError

_TAG = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}"
_ID = r"\d{8}-\d{6}-[0-9a-f]+"
_LATEST = r"latest(?:~([0-9]{0,9}))?"
_SHORTEST_ID = 4
_MOST_LISTED = 8


def check_tag(tag: str) -> None:
    """Raises InputError unless `tag` can name a run."""
    if not re.fullmatch(_TAG, tag):
        raise InputError(
            f"{tag!r} cannot be a tag: use up to 100 letters, digits and . _ + -, "
            "starting with a letter or digit"
        )
    if is_latest(tag) or re.fullmatch(_ID, tag):
        raise InputError(f"{tag!r} cannot be a tag: it already has a meaning as the name of a run")


def save_run(store: Store, run: Run, tags: Iterable[str] = ()) -> None:
    """Saves a run, which keeps its blobs in the store, and tags it. A tag that is in use moves to it."""
    tags = tuple(tags)
    for tag in tags:
        check_tag(tag)
    store.save_run(run.id, encode_run(run), sorted(run.blobs()), encode_summary(run))
    for tag in tags:
        store.set_tag(tag, run.id)


def is_latest(ref: str) -> bool:
    return re.fullmatch(_LATEST, ref) is not None


def open_run(ref: str, store: Store, subject: str | None = None, models: Sequence[str] = ()) -> OpenRun:
    """Opens the run that `ref` names, or raises an InputError that lists similar names.

    `latest` ranges over the runs of `subject`; without one, over those of the newest run's subject. If the
    subject has no runs here, as when it is another machine's path, the names in `models` choose the most
    similar subject.
    """
    from ttchop.runs.folders import open_folder

    if not ref:
        raise InputError("the name of a run cannot be empty")
    if is_latest(ref):
        # Fetched runs do not count, or `diff nightly latest` would compare the nightly run with itself.
        fetched = store.fetched_runs()
        built = [summary for summary in list_runs(store) if summary.id not in fetched]
        if fetched and not built:
            raise InputError(f"there is no {ref}: every run here was fetched. `ttchop build` makes one.")
        return _load(_latest_id(ref, built, subject, models), store, ref)
    folder = open_folder(ref)
    run_id = _find_id(ref, store, exact=folder is not None) if re.fullmatch(_TAG, ref) else None
    if folder and run_id and folder.run.id != run_id:
        raise InputError(
            f"{ref!r} is ambiguous: write ./{ref} for the folder, or {run_id} for the run in the store"
        )
    if folder:
        return folder
    if run_id:
        return _load(run_id, store, ref)
    raise InputError(_unknown_name_message(ref, store))


def _runs_of(summaries: list[RunSummary], subject: str, models: Sequence[str] = ()) -> list[RunSummary]:
    """Returns the runs of a subject or, if it has none, of the subject that shares most of `models`."""
    own = [summary for summary in summaries if summary.subject == subject]
    if own:
        return own
    wanted = set(models)

    def similarity(summary: RunSummary) -> tuple[float, bool]:
        shared = len(wanted.intersection(summary.models)) / len(wanted.union(summary.models))
        return shared, os.path.basename(summary.subject) == os.path.basename(subject)

    closest = max(
        (summary for summary in summaries if wanted.intersection(summary.models)),
        key=similarity,
        default=None,
    )
    return [summary for summary in summaries if closest and summary.subject == closest.subject]


def _latest_id(ref: str, summaries: list[RunSummary], subject: str | None, models: Sequence[str]) -> str:
    """Returns the id of the run that `latest` or `latest~N` stands for, or raises InputError."""
    back = int(ref.partition("~")[2] or 1) if "~" in ref else 0
    if not summaries:
        raise InputError(f"there is no {ref}: the store holds no runs yet. `ttchop build` makes one.")
    subject = summaries[0].subject if subject is None else subject
    own = _runs_of(summaries, subject, models)
    if not own:
        raise InputError(f"there is no {ref}: {subject} has no runs. The newest are:{_run_list(summaries)}")
    if back >= len(own):
        runs = count(len(own), "run")
        raise InputError(f"there is no {ref}: {own[0].subject} has only {runs}:{_run_list(own)}")
    return own[back].id


def _find_id(ref: str, store: Store, exact: bool) -> str | None:
    """Returns the id of the run that a tag or an id names, here or in the shared cache.

    Unless `exact` is set, the start of an id, or of its last part, will do.
    """
    found = store.fetch_run(ref) or store.tags().get(ref)
    if found:
        return found
    summaries = list_runs(store)
    if any(summary.id == ref for summary in summaries) or (re.fullmatch(_ID, ref) and _read(ref, store)):
        return ref
    if exact or len(ref) < _SHORTEST_ID:
        return None
    near = [
        summary
        for summary in summaries
        if summary.id.startswith(ref) or summary.id.split("-")[-1].startswith(ref)
    ]
    if len(near) > 1:
        raise InputError(f"{ref!r} is ambiguous: it fits {len(near)} runs:{_run_list(near)}")
    return near[0].id if near else None


def _read(run_id: str, store: Store) -> bytes | None:
    try:
        return store.load_run(run_id)
    except StoreError as damaged:
        raise InputError(str(damaged)) from None


def _load(run_id: str, store: Store, ref: str) -> OpenRun:
    data = _read(run_id, store)
    if data is None:
        raise InputError(f"{ref} names run {run_id}, which is no longer in the store")
    return OpenRun(decode_run(data, f"run {run_id}"), store.get_blob, ref)


def _unknown_name_message(ref: str, store: Store) -> str:
    """Explains that `ref` names no run, and suggests names that do."""
    from difflib import get_close_matches

    if os.path.exists(ref):
        return f"{ref} is not an output folder of ttchop: it holds no run.json or unique_modules.json"
    if os.sep in ref:
        return f"there is no folder {ref}"
    summaries = list_runs(store)
    by_suffix = {summary.id.split("-")[-1]: summary.id for summary in summaries}
    names = [*store.tags(), *by_suffix, *(summary.id for summary in summaries), "latest", "latest~1"]
    near = dict.fromkeys(by_suffix.get(name, name) for name in get_close_matches(ref, names, n=4))
    message = f"no run, tag or folder is named {ref!r}."
    if not summaries:
        return f"{message} The store at {store.root} holds no runs."
    if near:
        return f"{message} Did you mean {' or '.join(near)}?"
    tags = f"\nTags: {', '.join(sorted(store.tags())[:_MOST_LISTED])}" if store.tags() else ""
    return f"{message} The newest runs are:{_run_list(summaries)}{tags}"


def _run_list(summaries: list[RunSummary]) -> str:
    lines = [f"\n  {summary.id}  {summary.subject}" for summary in summaries[:_MOST_LISTED]]
    if len(summaries) > _MOST_LISTED:
        lines.append(f"\n  and {len(summaries) - _MOST_LISTED} more: see `ttchop runs`")
    return "".join(lines)
