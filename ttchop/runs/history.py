"""Saving runs, and finding them again by id, tag, `latest~N` or output folder."""

import os
import re
from collections.abc import Iterable, Sequence

from ttchop.errors import InputError
from ttchop.records.run import Run
from ttchop.runs import OpenRun
from ttchop.runs.codec import decode_run, encode_run
from ttchop.runs.index import RunSummary, encode_label, list_runs
from ttchop_cache import Store, StoreError

_TAG = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}"
_ID = r"\d{8}-\d{6}-[0-9a-f]+"
_LATEST = r"latest(?:~([0-9]{0,9}))?"
_SHORTEST_ID = 4
_MOST_LISTED = 8


def check_tag(tag: str) -> None:
    """Raise InputError unless `tag` can name a run."""
    if not re.fullmatch(_TAG, tag):
        raise InputError(
            f"{tag!r} cannot be a tag: use up to 100 letters, digits and . _ + -, "
            "starting with a letter or digit"
        )
    if is_latest(tag) or re.fullmatch(_ID, tag):
        raise InputError(f"{tag!r} cannot be a tag: it already has a meaning as the name of a run")


def save_run(store: Store, run: Run, tags: Iterable[str] = ()) -> None:
    """Keep a run with its blobs. A tag that is in use moves to it."""
    tags = tuple(tags)
    for tag in tags:
        check_tag(tag)
    store.save_run(run.id, encode_run(run), sorted(run.blobs()), encode_label(run))
    for tag in tags:
        store.set_tag(tag, run.id)


def is_latest(ref: str) -> bool:
    return re.fullmatch(_LATEST, ref) is not None


def open_run(ref: str, store: Store, subject: str | None = None, models: Sequence[str] = ()) -> OpenRun:
    """The run that `ref` names, or an InputError that lists the near ones.

    `latest` ranges over the runs of `subject`; without one, over those of the newest run's subject.
    If the subject has no runs here, as when it is another machine's path, `models` finds its twin.
    """
    from ttchop.runs.folders import open_folder

    if not ref:
        raise InputError("the name of a run cannot be empty")
    if is_latest(ref):
        fetched = store.fetched_runs()  # or `diff nightly latest` would set the nightly run against itself
        built = [label for label in list_runs(store) if label.id not in fetched]
        if fetched and not built:
            raise InputError(f"there is no {ref}: every run here was fetched. `ttchop build` makes one.")
        return _load(_latest(ref, built, subject, models), store, ref)
    folder = open_folder(ref)
    run_id = _named(ref, store, exact=folder is not None) if re.fullmatch(_TAG, ref) else None
    if folder and run_id and folder.run.id != run_id:
        raise InputError(
            f"{ref!r} is ambiguous: write ./{ref} for the folder, or {run_id} for the run in the store"
        )
    if folder:
        return folder
    if run_id:
        return _load(run_id, store, ref)
    raise InputError(_unknown(ref, store))


def _runs_of(labels: list[RunSummary], subject: str, models: Sequence[str] = ()) -> list[RunSummary]:
    """The runs of a subject; failing that, of the subject here that is most like it."""
    own = [label for label in labels if label.subject == subject]
    if own:
        return own
    wanted = set(models)

    def likeness(label: RunSummary) -> tuple[float, bool]:
        shared = len(wanted.intersection(label.models)) / len(wanted.union(label.models))
        return shared, os.path.basename(label.subject) == os.path.basename(subject)

    twin = max((label for label in labels if wanted.intersection(label.models)), key=likeness, default=None)
    return [label for label in labels if twin and label.subject == twin.subject]


def _latest(ref: str, labels: list[RunSummary], subject: str | None, models: Sequence[str]) -> str:
    back = int(ref.partition("~")[2] or 1) if "~" in ref else 0
    if not labels:
        raise InputError(f"there is no {ref}: the store holds no runs yet. `ttchop build` makes one.")
    subject = labels[0].subject if subject is None else subject
    own = _runs_of(labels, subject, models)
    if not own:
        raise InputError(f"there is no {ref}: {subject} has no runs. The newest are:{_listing(labels)}")
    if back >= len(own):
        count = "1 run" if len(own) == 1 else f"{len(own)} runs"
        raise InputError(f"there is no {ref}: {own[0].subject} has only {count}:{_listing(own)}")
    return own[back].id


def _named(ref: str, store: Store, exact: bool) -> str | None:
    """The id for a tag, an id, or the start or end of an id. The shared cache is asked too."""
    found = store.fetch_run(ref) or store.tags().get(ref)
    if found:
        return found
    labels = list_runs(store)
    if any(label.id == ref for label in labels) or (re.fullmatch(_ID, ref) and _read(ref, store)):
        return ref
    if exact or len(ref) < _SHORTEST_ID:
        return None
    near = [label for label in labels if label.id.startswith(ref) or label.id.split("-")[-1].startswith(ref)]
    if len(near) > 1:
        raise InputError(f"{ref!r} is ambiguous: it fits {len(near)} runs:{_listing(near)}")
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


def _unknown(ref: str, store: Store) -> str:
    from difflib import get_close_matches

    if os.path.exists(ref):
        return f"{ref} is not an output folder of ttchop: it holds no run.json or unique_modules.json"
    if os.sep in ref:
        return f"there is no folder {ref}"
    labels = list_runs(store)
    by_suffix = {label.id.split("-")[-1]: label.id for label in labels}
    names = [*store.tags(), *by_suffix, *(label.id for label in labels), "latest", "latest~1"]
    near = dict.fromkeys(by_suffix.get(name, name) for name in get_close_matches(ref, names, n=4))
    message = f"no run, tag or folder is named {ref!r}."
    if not labels:
        return f"{message} The store at {store.root} holds no runs."
    if near:
        return f"{message} Did you mean {' or '.join(near)}?"
    tags = f"\nTags: {', '.join(sorted(store.tags())[:_MOST_LISTED])}" if store.tags() else ""
    return f"{message} The newest runs are:{_listing(labels)}{tags}"


def _listing(labels: list[RunSummary]) -> str:
    lines = [f"\n  {label.id}  {label.subject}" for label in labels[:_MOST_LISTED]]
    if len(labels) > _MOST_LISTED:
        lines.append(f"\n  and {len(labels) - _MOST_LISTED} more: see `ttchop runs`")
    return "".join(lines)
