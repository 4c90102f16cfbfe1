"""Classifies the failures of two runs as regressed, fixed, changed or no longer tested.

It works on one finding in one module at a time. Old and new failures are paired, the surest matches first. An
old failure that is left over has gone, and a new one that is left over has appeared.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.diff.record import Change, ModelDiff, Untested
from ttchop.records.cause import normalize_message
from ttchop.records.module_paths import ROOT, ModulePath, is_within
from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.cross_run import CrossRunCoverage

_normalized = cache(normalize_message)


class ModuleFailure(NamedTuple):
    """One failing finding in one of its modules."""

    finding: Finding
    path: ModulePath


class _Classified(NamedTuple):
    """A failure on its way to becoming part of a `Change`."""

    failure: ModuleFailure
    before: Finding | None = None  # the finding that it replaces
    note: str = ""


def module_failures(findings: Iterable[Finding]) -> list[ModuleFailure]:
    return [
        ModuleFailure(found, path) for found in findings if found.fails for path in found.modules or (ROOT,)
    ]


def narrowed(finding: Finding, paths: Iterable[ModulePath]) -> Finding:
    """Returns the finding as it shows in only these of its modules."""
    modules = tuple(dict.fromkeys(paths))
    if modules == finding.modules:
        return finding
    origins = tuple(origin for origin in finding.origins if origin.module in modules)
    source = next((origin.source for origin in origins if origin.source), finding.source)
    return replace(finding, modules=modules, origins=origins, source=source)


def same_cause(old: Finding, new: Finding) -> bool:
    """Returns whether findings of two runs are one failure. Sizes and addresses in messages may differ."""
    if (old.kind, old.op, old.backward) != (new.kind, new.op, new.backward):
        return False
    if old.id != new.id and old.torch_op != new.torch_op:
        return False
    return old.message == new.message or _normalized(old.message) == _normalized(new.message)


class FailureClassifier:
    """Fills in the findings of one model's diff.

    `pairs` maps old module paths to new ones, and `tickets` are those of the new run, by finding id.
    """

    def __init__(
        self, old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath], tickets: dict[str, str]
    ) -> None:
        self._new_paths = pairs
        self._old_paths = {after: before for before, after in pairs.items()}
        self._tickets = tickets
        self._new_coverage = CrossRunCoverage(new, old, pairs)
        self._old_coverage = CrossRunCoverage(old, new, self._old_paths)
        # The original ttchop names TTIR ops and words its messages otherwise, so only modules can be matched.
        self._match_by_module = old.front_end_info.original != new.front_end_info.original
        self._unpaired_old = module_failures(old.findings)
        self._unpaired_new = module_failures(new.findings)

    def classify(self, into: ModelDiff) -> None:
        """Pairs the failures, and writes each class of them to `into`. Call it once."""
        same = self._pair_in_place(self._same_failure, reuse=self._match_by_module)
        same += self._pair(self._relocated)
        changed = self._pair_in_place(self._same_op) + self._pair_in_place(self._replaced)
        changed += self._pair(self._was_hidden, reuse=True)
        into.unchanged = self._changes(_Classified(new) for _, new in same)
        into.changed = self._changes(_Classified(new, before=old.finding) for old, new in changed)
        self._classify_unpaired_old(into)
        self._classify_unpaired_new(into)

    def _same_failure(self, old: ModuleFailure, new: ModuleFailure) -> bool:
        if self._match_by_module:
            return old.finding.info.stops_export == new.finding.info.stops_export
        return same_cause(old.finding, new.finding)

    def _relocated(self, old: ModuleFailure, new: ModuleFailure) -> bool:
        """Returns whether the same failure is in another module because its code moved.

        Its module may have been renamed and edited, split off, or folded into its parent.
        """
        old_now = self._new_paths.get(old.path)  # where the old failure's module is in the new run
        added = new.path not in self._old_paths
        if self._match_by_module:
            related = old_now is not None and (is_within(new.path, old_now) or is_within(old_now, new.path))
        elif old_now is None:
            related = added or is_within(old.path, self._old_paths[new.path])
        else:
            related = added and is_within(new.path, old_now)
        return related and self._same_failure(old, new)

    def _same_op(self, old: ModuleFailure, new: ModuleFailure) -> bool:
        before, after = old.finding, new.finding
        shared = {before.op, before.torch_op} & {after.op, after.torch_op}
        return bool(shared - {None}) and before.backward == after.backward

    def _replaced(self, old: ModuleFailure, new: ModuleFailure) -> bool:
        """Returns whether the old failure is gone or can no longer be reached, so the new one replaces it."""
        ended = new.finding.info.stops_export or (new.finding.op is None and new.finding.torch_op is None)
        return ended or self._new_coverage.why_not_covered(old.finding, old.path, but=new.finding) is None

    def _was_hidden(self, old: ModuleFailure, new: ModuleFailure) -> bool:
        """Returns whether the old failure, now gone, kept the old run from reaching the new one."""
        old_now = self._new_paths.get(old.path)  # where the old failure's module is in the new run
        if old_now is None or new.path not in self._old_paths:
            return False
        if old.finding.info.stops_export:
            hidden = (
                is_within(new.path, old_now)
                and self._old_coverage.why_not_covered(new.finding, new.path) is not None
            )
        else:
            hidden = new.finding.op == WHOLE_GRAPH and is_within(old_now, new.path)
        return hidden and self._new_coverage.why_not_covered(old.finding, old.path) is None

    def _pair_in_place(
        self, fits: Callable[[ModuleFailure, ModuleFailure], bool], reuse: bool = False
    ) -> list[tuple[ModuleFailure, ModuleFailure]]:
        """Pairs failures as `_pair` does, but only those in the same module."""
        by_path: dict[ModulePath | None, list[ModuleFailure]] = {}
        for old in self._unpaired_old:
            by_path.setdefault(self._new_paths.get(old.path), []).append(old)
        return self._pair(fits, reuse, lambda new: by_path.get(new.path, []))

    def _pair(
        self,
        fits: Callable[[ModuleFailure, ModuleFailure], bool],
        reuse: bool = False,
        candidates: Callable[[ModuleFailure], list[ModuleFailure]] | None = None,
    ) -> list[tuple[ModuleFailure, ModuleFailure]]:
        """Returns the pairs of old and new failures that fit, and takes them off the unpaired lists.

        A failure is in at most one pair, unless `reuse` is set.
        """
        pairs = []
        taken: set[int] = set()
        for new in self._unpaired_new:
            for old in candidates(new) if candidates else self._unpaired_old:
                if (reuse or id(old) not in taken) and fits(old, new):
                    pairs.append((old, new))
                    taken.update((id(old), id(new)))
                    if not reuse:
                        break
        self._unpaired_old = [failure for failure in self._unpaired_old if id(failure) not in taken]
        self._unpaired_new = [failure for failure in self._unpaired_new if id(failure) not in taken]
        return pairs

    def _classify_unpaired_old(self, into: ModelDiff) -> None:
        """Lists each failure that is gone as fixed, or as untested if the new run could not have shown it."""
        fixed = []
        not_covered: dict[tuple[str, str], list[ModuleFailure]] = {}
        for failure in self._unpaired_old:
            if reason := self._new_coverage.why_not_covered(failure.finding, failure.path):
                not_covered.setdefault((failure.finding.id, reason), []).append(failure)
            else:
                fixed.append(_Classified(failure))
        into.fixed = self._changes(fixed, ticketed=False)
        for (_, reason), group in not_covered.items():
            finding = narrowed(group[0].finding, (failure.path for failure in group))
            into.untested.append(Untested(finding.modules, reason, finding))

    def _classify_unpaired_new(self, into: ModelDiff) -> None:
        """Lists each failure that appeared as a regression, or as a new known failure."""
        regressed: list[_Classified] = []
        known: list[_Classified] = []
        for failure in self._unpaired_new:
            reason = self._old_coverage.why_not_covered(failure.finding, failure.path)
            if failure.path not in self._old_paths:
                note = "a new module"
            else:
                note = f"in the old run, {reason}" if reason else ""
            # A ticket does not excuse a failure in a module that the old run showed to be free of it.
            if reason and failure.finding.id in self._tickets:
                known.append(_Classified(failure, note=note))
            else:
                regressed.append(_Classified(failure, note=note))
        into.regressed = self._changes(regressed)
        into.known = self._changes(known)

    def _changes(self, found: Iterable[_Classified], ticketed: bool = True) -> list[Change]:
        """Returns one change for each finding, however many modules it is in."""
        groups: dict[str, list[_Classified]] = {}
        for entry in found:
            groups.setdefault(entry.failure.finding.id, []).append(entry)
        changes = []
        for name, group in groups.items():
            failure, before, note = group[0]
            changes.append(
                Change(
                    narrowed(failure.finding, (entry.failure.path for entry in group)),
                    before=before,
                    note=note if all(entry.note == note for entry in group) else "",
                    ticket=self._tickets.get(name) if ticketed else None,
                )
            )
        return changes
