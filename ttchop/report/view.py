"""One model's result, indexed for the reports."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from ttchop.records.run import FAILING, Analysis, Finding, ModelRun, Module, ModuleGraph, OpUse, UniqueModule
from ttchop.records.verdict import Test

# How a program fared, given its finding: a failing verdict does not always fail the module.
Outcome = Literal["passed", "failed", "inconclusive", "isolated_only", "not_tested"]


class Blobs:
    """Reads each blob once, and remembers those that are lost."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self._seen: dict[str, bytes | None] = {}

    def data(self, name: str | None) -> bytes | None:
        if not name:
            return None
        if name not in self._seen:
            self._seen[name] = self._read(name)
        return self._seen[name]

    def text(self, name: str | None) -> str | None:
        data = self.data(name)
        return None if data is None else data.decode(errors="replace")

    @property
    def lost(self) -> list[str]:
        return [name for name, data in self._seen.items() if data is None]


class OpResult(Struct, frozen=True):
    """One unique op of one of a unit's graphs."""

    graph: int
    use: OpUse
    test: Test | None
    outcome: Outcome
    finding: Finding | None


class View:
    def __init__(self, model: ModelRun, analysis: Analysis, blobs: Blobs) -> None:
        self.model = model
        self.analysis = analysis
        self.blobs = blobs
        self.units = {unit.id: unit for unit in analysis.units}
        self.modules = {module.path: module for module in analysis.modules}
        self.children: dict[str | None, list[Module]] = {}
        for module in analysis.modules:
            self.children.setdefault(module.parent, []).append(module)
        self.tickets = {
            name: known.entry.ticket
            for known in model.known
            if known.state == "fails"
            for name in known.findings
        }
        self._by_test: dict[str, list[Finding]] = {}
        self.owned: dict[str, list[Finding]] = {}  # by module path
        for finding in analysis.findings:
            for key in finding.tests:
                self._by_test.setdefault(key, []).append(finding)
            for path in finding.modules:
                self.owned.setdefault(path, []).append(finding)
        self._ops: dict[str, list[OpResult]] = {}

    def test(self, key: str | None) -> Test | None:
        return self.analysis.tests.get(key) if key else None

    def first_test(self, finding: Finding) -> Test | None:
        return self.test(next(iter(finding.tests), None))

    def judge(self, unit: UniqueModule, key: str | None) -> tuple[Outcome, Finding | None]:
        """How a program fared in a unit. One op can fail one module and be harmless in another."""
        test = self.test(key)
        if key is None or test is None:
            return "not_tested", None
        if test.verdict.kind is None:
            return "passed", None
        failing = unit.status in FAILING
        finding = max(self._by_test.get(key, ()), key=lambda found: found.fails == failing, default=None)
        kind = finding.kind if finding else test.verdict.kind
        if kind == "inconclusive":
            return "inconclusive", finding
        return ("isolated_only" if kind == "isolated_only" else "failed"), finding

    def judge_graph(self, unit: UniqueModule, graph: ModuleGraph) -> Outcome:
        """How a whole graph fared, its numbers on the real inputs included."""
        if any(not comparison.passed for comparison in graph.numbers):
            return "failed"
        return self.judge(unit, graph.test)[0]

    def ops(self, unit: UniqueModule) -> list[OpResult]:
        """A unit's ops in the one order that all its files share."""
        if unit.id not in self._ops:
            self._ops[unit.id] = [
                OpResult(number, use, self.test(use.test), *self.judge(unit, use.test))
                for number, graph in enumerate(unit.graphs)
                for use in graph.ops
            ]
        return self._ops[unit.id]

    def findings(self, unit: UniqueModule) -> list[Finding]:
        """The findings that show in a unit: its own, and those of the ops and fallbacks in its graphs."""
        found = [result.finding for result in self.ops(unit)]
        found += [self.judge(unit, graph.test)[1] for graph in unit.graphs]
        for origin in unit.fallbacks:
            found += [
                finding
                for finding in self.owned.get(origin.module, ())
                if finding.kind == "cpu_fallback" and finding.torch_op == origin.torch_op
            ]
        for path in unit.occurrences:
            # A module called in several ways owns the findings of all its calls.
            shared = path in self.modules and len(self.modules[path].units) > 1
            if not (shared and (unit.status not in FAILING or any(found))):
                found += self.owned.get(path, ())
        return list({finding.id: finding for finding in found if finding}.values())

    def ancestors(self, module: Module) -> Iterator[Module]:
        """Nearest first."""
        seen = {module.path}
        while module.parent in self.modules and module.parent not in seen:
            module = self.modules[module.parent]
            seen.add(module.path)
            yield module
