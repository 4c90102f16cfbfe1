"""Indexes one model's result for the reports."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ttchop.records.kinds import KINDS
from ttchop.records.memory import of_several
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import FAILING, Analysis, Finding, ModelRun, Module, ModuleGraph, OpUse, UniqueModule
from ttchop.records.verdict import Test
from ttchop.runs.opened import BlobReader
from ttchop_cache.digests import Digest, Key

# How a program fared, given its finding: a failing verdict does not always fail the module.
ProgramOutcome = Literal["passed", "failed", "inconclusive", "isolated_only", "not_tested"]


class Blobs:
    """Reads each blob once, and remembers those that are lost."""

    def __init__(self, read: BlobReader) -> None:
        self._read = read
        self._seen: dict[Digest, bytes | None] = {}

    def data(self, name: Digest | None) -> bytes | None:
        if not name:
            return None
        if name not in self._seen:
            self._seen[name] = self._read(name)
        return self._seen[name]

    def text(self, name: Digest | None) -> str | None:
        data = self.data(name)
        return None if data is None else data.decode(errors="replace")

    @property
    def lost(self) -> list[Digest]:
        return [name for name, data in self._seen.items() if data is None]


class OpResult(Struct, frozen=True):
    """How one unique op fared in one graph of a unique module."""

    graph: int
    use: OpUse
    test: Test | None
    outcome: ProgramOutcome
    finding: Finding | None


class View:
    """One model's result, with the lookups that its reports share."""

    def __init__(self, model: ModelRun, analysis: Analysis, blobs: Blobs) -> None:
        self.model = model
        self.analysis = analysis
        self.blobs = blobs
        self.units = {unit.id: unit for unit in analysis.units}
        self.modules = {module.path: module for module in analysis.modules}
        self.children: dict[ModulePath | None, list[Module]] = {}
        for module in analysis.modules:
            self.children.setdefault(module.parent, []).append(module)
        self.tickets = model.tickets
        self._by_test: dict[Key, list[Finding]] = {}
        self.owned: dict[ModulePath, list[Finding]] = {}
        for finding in (one for one in analysis.findings if not one.behind):  # no export has those
            for key in finding.tests:
                self._by_test.setdefault(key, []).append(finding)
            for path in finding.modules:
                self.owned.setdefault(path, []).append(finding)
        self._ops: dict[str, list[OpResult]] = {}

    def test(self, key: Key | None) -> Test | None:
        return self.analysis.tests.get(key) if key else None

    def first_test(self, finding: Finding) -> Test | None:
        return self.analysis.first_test(finding)

    def reproduced_test(self, finding: Finding) -> Test | None:
        """Returns the test that a finding's reproducer holds: its shrunk chain, or else its first.

        There is none for graphs that fail only together, as any one of them would pass.
        """
        test = self.test(finding.shrunk) or self.first_test(finding)
        return None if test and of_several(test.verdict.memory) else test

    def outcome_of(self, unit: UniqueModule, key: Key | None) -> tuple[ProgramOutcome, Finding | None]:
        """Returns how a program fared in a unique module, and the finding that it belongs to there.

        One op can fail one module and be harmless in another.
        """
        test = self.test(key)
        if key is None or test is None:
            return "not_tested", None
        if test.verdict.kind is None:
            return "passed", None
        failing = unit.status in FAILING
        finding = max(self._by_test.get(key, ()), key=lambda found: found.fails == failing, default=None)
        kind = finding.info if finding else KINDS[test.verdict.kind]
        if not kind.decided:
            return "inconclusive", finding
        return ("isolated_only" if kind.only_alone else "failed"), finding

    def graph_outcome(self, unit: UniqueModule, graph: ModuleGraph) -> ProgramOutcome:
        """Returns how a whole graph fared, its numbers on the real inputs included."""
        if any(not comparison.passed for comparison in graph.numbers):
            return "failed"
        return self.outcome_of(unit, graph.test)[0]

    def ops(self, unit: UniqueModule) -> list[OpResult]:
        """Returns a unique module's ops, in the one order that all its files share."""
        if unit.id not in self._ops:
            self._ops[unit.id] = [
                OpResult(number, use, self.test(use.test), *self.outcome_of(unit, use.test))
                for number, graph in enumerate(unit.graphs)
                for use in graph.ops
            ]
        return self._ops[unit.id]

    def findings(self, unit: UniqueModule) -> list[Finding]:
        """Returns the findings that show in a unique module: its own, and those of its ops and fallbacks."""
        found = [result.finding for result in self.ops(unit)]
        found += [self.outcome_of(unit, graph.test)[1] for graph in unit.graphs]
        for origin in unit.fallbacks:
            found += [
                finding
                for finding in self.owned.get(origin.module, ())
                if finding.info.on_host and finding.torch_op == origin.torch_op
            ]
        for path in unit.occurrences:
            # A module that is called in several ways owns the findings of all its calls. One of these calls
            # gets them only if it fails and nothing of its own explains that.
            shared = path in self.modules and len(self.modules[path].units) > 1
            if not shared or (unit.status in FAILING and not any(found)):
                found += self.owned.get(path, ())
        return list({finding.id: finding for finding in found if finding}.values())

    def export_failure(self, unit: UniqueModule) -> str:
        """Says on one line why a unique module's export failed, or returns "" if it did not.

        The last line of the trace serves only where no finding says why: after a crash it is a frame.
        """
        if not unit.error:
            return ""
        said = (finding.message for finding in self.findings(unit) if finding.info.stops_export)
        return next(said, unit.error.strip().rpartition("\n")[2])

    def ancestors(self, module: Module) -> Iterator[Module]:
        """Yields the modules above this one, nearest first. A damaged run may hold a cycle, which ends it."""
        seen = {module.path}
        while module.parent in self.modules and module.parent not in seen:
            module = self.modules[module.parent]
            seen.add(module.path)
            yield module
