"""Sorts a diff into the lists that the terminal, Markdown and HTML all show. Nothing is escaped yet."""

from collections.abc import Callable, Iterable, Iterator

from ttchop.diff.cause_list import cause_entries
from ttchop.diff.entry import (
    DiffEntry,
    DiffSection,
    Place,
    Side,
    Tone,
    model_address,
    module_place,
)
from ttchop.diff.memory_entry import collective_details, peak_details, peak_title
from ttchop.diff.record import BROKEN, Change, Diff, ModelDiff, OpChange
from ttchop.records.cause import normalize_message
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import Finding
from ttchop.records.verdict import WHOLE_GRAPH, Comparison
from ttchop.report import labels
from ttchop.report.backtrace import tidy

_NEW_MODEL_NOTE = "only a new model: the old run does not have it"
_OWN_TO_A_MODEL = ("at", "specs")  # the details that do not keep the entries of a suite apart


def sections(diff: Diff) -> list[DiffSection]:
    """Returns the sections that have entries: what regressed, what still fails, and then the rest."""
    models = [_ModelEntries(diff, model) for model in diff.models]

    def listed(key: str, title: str, tone: Tone, unit: str, of: "_Lister") -> DiffSection:
        entries = [of(model) for model in models]
        return DiffSection(key, title, tone, unit, _merged(entries) if diff.suite else list(entries[0]))

    def background(key: str, title: str, unit: str, of: "_Lister") -> DiffSection:
        section = listed(key, title, "plain", unit, of)
        groups: dict[tuple[Place, ...], list[DiffEntry]] = {}
        for entry in section.entries:
            groups.setdefault(entry.places, []).append(entry)
        entries = [entry for group in groups.values() for entry in group]
        return section._replace(entries=entries, brief=True, folded=True)

    found = [
        listed("regressed", "Regressed", "bad", "failure", _ModelEntries.regressed),
        listed("undecided", "Undecided", "warn", "reason", _ModelEntries.undecided),
        listed("changed", "Fails differently", "warn", "failure", _ModelEntries.changed),
        listed("still_failing", "Still failing", "warn", "failure", _ModelEntries.still_failing),
        listed("known", "New known failures", "plain", "failure", _ModelEntries.known),
        listed(
            "still_known", "Known failures that still fail", "plain", "failure", _ModelEntries.still_known
        ),
        listed("untested", "No longer tested", "warn", "failure", _ModelEntries.untested),
        listed("fixed", "Fixed", "good", "failure", _ModelEntries.fixed),
        listed("stale", "Known failures to review", "warn", "failure", _ModelEntries.stale),
        listed("drifted", "Numbers drifted", "warn", "comparison", _ModelEntries.drifted),
        listed("weakened", "Tested less than before", "warn", "module", _ModelEntries.weakened),
        listed("memory", "Peak memory changed", "plain", "model", _ModelEntries.memory),
        listed("collectives", "Collectives changed", "plain", "collective", _ModelEntries.collectives),
        DiffSection("causes", "What changed", "plain", "cause", cause_entries(diff), brief=True),
        background("added", "Added", "module", _ModelEntries.added),
        background("removed", "Removed", "module", _ModelEntries.removed),
        background("moved", "Moved or renamed", "module", _ModelEntries.moved),
        background("ops_added", "Added ops", "op", _ModelEntries.ops_added),
        background("ops_removed", "Removed ops", "op", _ModelEntries.ops_removed),
    ]
    return [section for section in found if section.entries]


def _merged(by_model: list[Iterator[DiffEntry]]) -> list[DiffEntry]:
    """Returns a suite's entries, with those that models share as one.

    The most shared come first, and those of new models last.
    """
    groups: dict[object, list[tuple[int, DiffEntry]]] = {}
    for number, entries in enumerate(by_model):
        for entry in entries:
            identity = tuple(
                (label, normalize_message(text)) if label in ("error", "was") else (label, text)
                for label, text in entry.details
                if label not in _OWN_TO_A_MODEL
            )
            groups.setdefault((entry.title or entry.places, identity), []).append((number, entry))
    merged = []
    for group in sorted(groups.values(), key=lambda group: -len({number for number, _ in group})):
        same = [entry for _, entry in group]
        differ = {one for one in _OWN_TO_A_MODEL if len({dict(entry.details).get(one) for entry in same}) > 1}
        merged.append(
            same[0]._replace(
                places=tuple(dict.fromkeys(place for entry in same for place in entry.places)),
                details=tuple(detail for detail in same[0].details if detail[0] not in differ),
                findings=tuple(dict.fromkeys(address for entry in same for address in entry.findings)),
            )
        )
    return sorted(merged, key=lambda entry: entry.new_model)


class _ModelEntries:
    """Yields one model's entries, with a method for each section."""

    def __init__(self, diff: Diff, model: ModelDiff) -> None:
        self._diff = diff
        self._model = model

    def regressed(self) -> Iterator[DiffEntry]:
        for change in self._model.regressed:
            if self._model.is_new:
                yield self._failure(change.finding, "new", note=_NEW_MODEL_NOTE)._replace(new_model=True)
            else:
                yield self._change(change)

    def undecided(self) -> Iterator[DiffEntry]:
        return (DiffEntry(reason, self._whole("new")) for reason in self._model.undecided)

    def changed(self) -> Iterator[DiffEntry]:
        return map(self._change, self._model.changed)

    def still_failing(self) -> Iterator[DiffEntry]:
        return (self._change(change) for change in self._model.unchanged if not change.ticket)

    def known(self) -> Iterator[DiffEntry]:
        return map(self._change, self._model.known)

    def still_known(self) -> Iterator[DiffEntry]:
        return (self._change(change) for change in self._model.unchanged if change.ticket)

    def untested(self) -> Iterator[DiffEntry]:
        for entry in self._model.untested:
            if entry.finding:
                yield self._failure(entry.finding, "old", why=f"not shown to be fixed: {entry.reason}")

    def fixed(self) -> Iterator[DiffEntry]:
        return (self._failure(change.finding, "old") for change in self._model.fixed)

    def stale(self) -> Iterator[DiffEntry]:
        for known in self._model.stale:
            title = f"{labels.known_pattern(known)} {labels.known(known)}"
            yield DiffEntry(title, self._whole("new"), (("ticket", known.entry.ticket),))

    def drifted(self) -> Iterator[DiffEntry]:
        for drift in self._model.drifted:
            level = labels.LEVELS[drift.new.level]
            figures = ("old", _figures(drift.old)), ("new", _figures(drift.new))
            yield DiffEntry(f"{labels.op(drift.op)}, {level}", self._modules("new", [drift.module]), figures)

    def weakened(self) -> Iterator[DiffEntry]:
        for entry in self._model.untested:
            if not entry.finding:
                yield DiffEntry(entry.reason, self._modules("new", entry.modules))

    def memory(self) -> Iterator[DiffEntry]:
        for change in self._model.memory:
            yield DiffEntry(peak_title(change), self._modules("new", [change.module]), peak_details(change))

    def collectives(self) -> Iterator[DiffEntry]:
        for change in self._model.collectives:
            places = self._modules("new" if change.new.count else "old", [change.module])
            yield DiffEntry(change.op, places, collective_details(change))

    def added(self) -> Iterator[DiffEntry]:
        return self._outermost("new", self._model.added)

    def removed(self) -> Iterator[DiffEntry]:
        return self._outermost("old", self._model.removed)

    def moved(self) -> Iterator[DiffEntry]:
        """Leaves out the modules that only moved along with their parent."""
        for old, new in self._model.moved.items():
            (old_parent, _, old_leaf), (parent, _, leaf) = old.rpartition("."), new.rpartition(".")
            if (self._model.moved.get(ModulePath(old_parent)), old_leaf) != (parent, leaf):
                before, after = self._modules("old", [old]) + self._modules("new", [new])
                yield DiffEntry("", (Place(f"{before.name} → {new}", after.address),))

    def ops_added(self) -> Iterator[DiffEntry]:
        return self._ops("new", self._model.ops_added)

    def ops_removed(self) -> Iterator[DiffEntry]:
        return self._ops("old", self._model.ops_removed)

    def _modules(self, side: Side, paths: Iterable[str]) -> tuple[Place, ...]:
        return tuple(module_place(self._diff, self._model, side, path) for path in paths)

    def _whole(self, side: Side) -> tuple[Place, ...]:
        """Returns the model itself as a place. A lone model needs no name."""
        return (Place(self._model.name, model_address(self._model, side)),) if self._diff.suite else ()

    def _failure(self, finding: Finding, side: Side, **more: str | None) -> DiffEntry:
        details = {"at": finding.source, "error": finding.message, "specs": labels.shardings(finding), **more}
        return DiffEntry(
            _title(finding),
            self._whole(side) if finding.id == BROKEN else self._modules(side, finding.modules or (ROOT,)),
            tuple((label, text) for label, text in details.items() if text),
            tidy(finding.trace),
            (model_address(self._model, side)._replace(finding=finding.id),),
        )

    def _change(self, change: Change) -> DiffEntry:
        before = change.before
        was = f"{_title(before)}: {before.message}" if before else None
        entry = self._failure(change.finding, "new", was=was, note=change.note, ticket=change.ticket)
        if before is None:
            return entry
        earlier = model_address(self._model, "old")._replace(finding=before.id)
        return entry._replace(findings=(*entry.findings, earlier))

    def _outermost(self, side: Side, paths: list[ModulePath]) -> Iterator[DiffEntry]:
        """Yields the paths whose parent is not among them. A whole model is listed as a cause instead."""
        among = set(paths)
        for path in paths:
            if path != ROOT and path.rpartition(".")[0] not in among:
                yield DiffEntry("", self._modules(side, [path]))

    def _ops(self, side: Side, ops: list[OpChange]) -> Iterator[DiffEntry]:
        return (DiffEntry(_op(op), self._modules(side, [op.module])) for op in ops if op.touched)


_Lister = Callable[[_ModelEntries], Iterator[DiffEntry]]


def _title(finding: Finding) -> str:
    if finding.id == BROKEN:
        return "the model does not load"
    torch_op = f" ({finding.torch_op})" if finding.torch_op and finding.op not in (None, WHOLE_GRAPH) else ""
    return f"{finding.kind}: {labels.finding_title(finding)}{torch_op}"


def _figures(numbers: Comparison) -> str:
    named = [("PCC", numbers.pcc), ("largest error", numbers.max_error)]
    return ", ".join(f"{name} {value:.6g}" for name, value in named if value is not None)


def _op(op: OpChange) -> str:
    if op.op is None:
        return f"{op.torch_op} on the host"
    parts = [op.op, op.types, op.attributes, f"from {op.torch_op}" if op.torch_op else ""]
    return " ".join(filter(None, parts))
