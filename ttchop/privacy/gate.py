"""The gate through which every entry and every run goes to a shared cache, unless values are to be shared.

A run always has a copy. An entry has one only if a build that takes it finds all that the entry itself would
have shown: where a program or an error cannot leave as it is, the entry stays here, and others do that work.
"""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ttchop.privacy.redact import BlobReader, Redactor
from ttchop.records.cause import normalize_message
from ttchop.records.export import Export
from ttchop.records.packing import pack, unpack_entry
from ttchop.records.run import Analysis, Run
from ttchop.records.run_summary import encode_summary
from ttchop.records.verdict import Verdict
from ttchop_cache.digests import Digest
from ttchop_cache.gate import Copy
from ttchop_cache.notices import warn

NOTE = "This is a copy without the model's values, its prints or the text of --arg. See --share-values."


def redacted(run: Run, blob: BlobReader) -> tuple[Run, BlobReader]:
    """Returns the copy of a run that a shared cache would get, and the reader of its blobs."""
    redactor = Redactor(blob)
    return _copy_of_run(run, redactor), redactor.blob


def _copy_of_run(run: Run, redactor: Redactor) -> Run:
    """Returns the copy of a run, which says in each model's notes that it is one."""
    copy = replace(redactor.copy(run), redacted=True)
    return _with_analyses(copy, lambda one: replace(one, notes=tuple(dict.fromkeys([*one.notes, NOTE]))))


def sharing_values(run: Run) -> Run:
    """Returns a run as if it had been built with --share-values."""
    return _with_analyses(run, lambda one: replace(one, options=replace(one.options, share_values=True)))


def _with_analyses(run: Run, change: Callable[[Analysis], Analysis]) -> Run:
    models = (replace(model, analysis=model.analysis and change(model.analysis)) for model in run.models)
    return replace(run, models=tuple(models))


def entry(kind: str, value: bytes, blob: BlobReader) -> Copy | None:
    """Returns the copy of an export or a verdict. An entry of any other kind has none."""
    if kind == "verdict" and (verdict := unpack_entry(value, Verdict)) and "numbers" in verdict.vetted:
        redactor = Redactor(blob, vetted=verdict.vetted)
        judged = redactor.copy(verdict)
        if normalize_message(judged.message) == normalize_message(verdict.message):
            return _copy(redactor, pack(judged), judged.blobs())
    if kind == "export" and (export := unpack_entry(value, Export)):
        redactor = Redactor(blob)
        traced = redactor.copy(export)
        if _shown_by(traced) == _shown_by(export):
            return _copy(redactor, pack(traced), traced.blobs())
    return None


def run(data: bytes, blob: BlobReader) -> Copy | None:
    """Returns the copy of a saved run. One of a later release has none, as its fields are not known."""
    try:
        saved = msgspec.json.decode(data, type=Run)
    except msgspec.DecodeError as error:
        warn(f"a run stays on this machine, as this ttchop cannot read it: {error}")
        return None
    redactor = Redactor(blob)
    copy = _copy_of_run(saved, redactor)
    if redactor.refused:
        warn(f"run {saved.id} stays on this machine: no rule covers {', '.join(sorted(redactor.refused))}")
    return _copy(redactor, msgspec.json.encode(copy), sorted(copy.blobs()), encode_summary(copy))


def _copy(redactor: Redactor, data: bytes, blobs: list[Digest], label: str = "") -> Copy | None:
    made = [redactor.made[name] for name in blobs if name in redactor.made]
    return None if redactor.refused else Copy(data, blobs, made, label)


def _shown_by(export: Export) -> object:
    """Returns all of an export that its tests and findings are made from."""
    error = export.error and normalize_message(export.error.message)
    return export.graphs, [step.aten for step in export.steps], error
