"""Sorting two runs' failures into regressed, fixed, changed and no longer tested.

The unit is a site: one finding in one module. Old and new sites are paired, surest likeness first.
An old site that is left has gone, and a new one has come.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.diff.record import Change, ModelDiff, Untested
from ttchop.records.cause import normalize_message
from ttchop.records.front_ends import ORIGINAL
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.evidence import Witness

_gist = cache(normalize_message)


class Site(NamedTuple):
    finding: Finding
    path: str


# A site, the finding that it replaces, and a note.
_Found = tuple[Site, Finding | None, str]


def sites(findings: Iterable[Finding]) -> list[Site]:
    return [Site(found, path) for found in findings if found.fails for path in found.modules or (ROOT,)]


def narrowed(finding: Finding, paths: Iterable[str]) -> Finding:
    """The finding as it shows in some of its modules."""
    modules = tuple(dict.fromkeys(paths))
    if modules == finding.modules:
        return finding
    origins = tuple(origin for origin in finding.origins if origin.module in modules)
    source = next((origin.source for origin in origins if origin.source), finding.source)
    return replace(finding, modules=modules, origins=origins, source=source)


def same_cause(old: Finding, new: Finding) -> bool:
    if (old.kind, old.op, old.backward) != (new.kind, new.op, new.backward):
        return False
    if old.id != new.id and old.torch_op != new.torch_op:
        return False
    return old.message == new.message or _gist(old.message) == _gist(new.message)


class Sorter:
    """Fills in the findings of one model's diff."""

    def __init__(self, old: Analysis, new: Analysis, pairs: dict[str, str], tickets: dict[str, str]) -> None:
        self._pairs = pairs
        self._back = {after: before for before, after in pairs.items()}
        self._tickets = tickets
        self._now = Witness(new, old, pairs)
        self._then = Witness(old, new, self._back)
        # The original names TTIR ops and words its messages otherwise, so only the place can be matched.
        self._foreign = (old.toolchain.front_end == ORIGINAL) != (new.toolchain.front_end == ORIGINAL)
        self._gone = sites(old.findings)
        self._come = sites(new.findings)

    def sort(self, into: ModelDiff) -> None:
        same = self._take_in_place(self._alike, reuse=self._foreign) + self._take(self._relocated)
        changed = self._take_in_place(self._same_op) + self._take_in_place(self._replaced)
        changed += self._take(self._uncovered, reuse=True)
        into.unchanged = len({new.finding.id for _, new in same})
        into.changed = self._changes((new, old.finding, "") for old, new in changed)
        self._sort_gone(into)
        self._sort_come(into)

    def _alike(self, old: Site, new: Site) -> bool:
        if self._foreign:
            return (old.finding.kind == "trace_error") == (new.finding.kind == "trace_error")
        return same_cause(old.finding, new.finding)

    def _relocated(self, old: Site, new: Site) -> bool:
        """The failing code moved: its module was renamed and edited, split off, or folded into its parent."""
        place = self._pairs.get(old.path)
        added = new.path not in self._back
        if self._foreign:
            related = place is not None and (is_within(new.path, place) or is_within(place, new.path))
        elif place is None:
            related = added or is_within(old.path, self._back[new.path])
        else:
            related = added and is_within(new.path, place)
        return related and self._alike(old, new)

    def _same_op(self, old: Site, new: Site) -> bool:
        before, after = old.finding, new.finding
        shared = {before.op, before.torch_op} & {after.op, after.torch_op}
        return bool(shared - {None}) and before.backward == after.backward

    def _replaced(self, old: Site, new: Site) -> bool:
        """The module's old failure is over, or cannot be reached any more, and it has another."""
        ended = new.finding.kind == "trace_error" or (new.finding.op is None and new.finding.torch_op is None)
        return ended or self._now.doubt(old.finding, old.path) is None

    def _uncovered(self, old: Site, new: Site) -> bool:
        """The old failure, now over, kept the old run from looking where the new one is."""
        place = self._pairs.get(old.path)
        if place is None or new.path not in self._back:
            return False
        if old.finding.kind == "trace_error":
            hidden = is_within(new.path, place) and self._then.doubt(new.finding, new.path) is not None
        else:
            hidden = new.finding.op == WHOLE_GRAPH and is_within(place, new.path)
        return hidden and self._now.doubt(old.finding, old.path) is None

    def _take_in_place(
        self, fits: Callable[[Site, Site], bool], reuse: bool = False
    ) -> list[tuple[Site, Site]]:
        by_place: dict[str | None, list[Site]] = {}
        for old in self._gone:
            by_place.setdefault(self._pairs.get(old.path), []).append(old)
        return self._take(fits, reuse, lambda new: by_place.get(new.path, []))

    def _take(
        self,
        fits: Callable[[Site, Site], bool],
        reuse: bool = False,
        candidates: Callable[[Site], list[Site]] | None = None,
    ) -> list[tuple[Site, Site]]:
        """Pair sites and take them off both lists: one to one, or with `reuse` all that fit."""
        pairs = []
        taken: set[int] = set()
        for new in self._come:
            for old in candidates(new) if candidates else self._gone:
                if (reuse or id(old) not in taken) and fits(old, new):
                    pairs.append((old, new))
                    taken.update((id(old), id(new)))
                    if not reuse:
                        break
        self._gone = [site for site in self._gone if id(site) not in taken]
        self._come = [site for site in self._come if id(site) not in taken]
        return pairs

    def _sort_gone(self, into: ModelDiff) -> None:
        fixed = []
        unproven: dict[tuple[str, str], list[Site]] = {}
        for site in self._gone:
            if reason := self._now.doubt(site.finding, site.path):
                unproven.setdefault((site.finding.id, reason), []).append(site)
            else:
                fixed.append((site, None, ""))
        into.fixed = self._changes(fixed, ticketed=False)
        for (_, reason), group in unproven.items():
            finding = narrowed(group[0].finding, (site.path for site in group))
            into.untested.append(Untested(finding.modules, reason, finding))

    def _sort_come(self, into: ModelDiff) -> None:
        regressed: list[_Found] = []
        known: list[_Found] = []
        for site in self._come:
            reason = self._then.doubt(site.finding, site.path)
            note = "a new module" if site.path not in self._back else reason and f"in the old run, {reason}"
            excused = reason and site.finding.id in self._tickets
            (known if excused else regressed).append((site, None, note or ""))
        into.regressed = self._changes(regressed)
        into.known = self._changes(known)

    def _changes(self, found: Iterable[_Found], ticketed: bool = True) -> list[Change]:
        """One change for each finding, however many modules it is in."""
        groups: dict[str, list[_Found]] = {}
        for entry in found:
            groups.setdefault(entry[0].finding.id, []).append(entry)
        changes = []
        for name, group in groups.items():
            site, before, note = group[0]
            changes.append(
                Change(
                    narrowed(site.finding, (entry[0].path for entry in group)),
                    before,
                    note if all(entry[2] == note for entry in group) else "",
                    self._tickets.get(name) if ticketed else None,
                )
            )
        return changes
