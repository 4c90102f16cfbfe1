"""Follows a run's ops from their StableHLO to their TTIR and TTNN, and words what became of them."""

from typing import Literal

from ttchop.ir.locations import op_line
from ttchop.ir.lowering import Landing, Lowering
from ttchop.records.run import ModuleGraph
from ttchop.records.verdict import Test
from ttchop.report import labels
from ttchop.report.view import View
from ttchop_cache.digests import Digest, Key

Dialect = Literal["ttir", "ttnn"]
DIALECTS: tuple[Dialect, ...] = ("ttir", "ttnn")


class Lowerings:
    """The lowerings of one model's programs. Each is read once."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._read: dict[tuple[Digest, Digest | None, bool], Lowering | None] = {}
        self._op_lines: dict[Digest, int | None] = {}

    def of_graph(self, graph: ModuleGraph, dialect: Dialect) -> Lowering | None:
        """Returns a graph's lowering, or None if it did not get that far or its text is lost."""
        test = self._view.test(graph.test)
        return self._lowering(graph.text, test, dialect, graph) if test else None

    def of_test(self, test: Test, dialect: Dialect) -> Lowering | None:
        """Returns the lowering of any program, with no knowledge of what its ops become alone."""
        return self._lowering(test.program.text, test, dialect, None)

    def op_line(self, test: Test) -> int | None:
        """Returns the line of a one-op program's op in its StableHLO."""
        program = test.program
        if program.text not in self._op_lines:
            self._op_lines[program.text] = op_line(self._view.blobs.text(program.text) or "", program.op)
        return self._op_lines[program.text]

    def _lowering(
        self, text: Digest, test: Test, dialect: Dialect, graph: ModuleGraph | None
    ) -> Lowering | None:
        blob = test.verdict.ttir if dialect == "ttir" else test.verdict.ttnn
        name = text, blob, graph is None
        if name not in self._read:
            stablehlo, lowered = self._view.blobs.text(text), self._view.blobs.text(blob)
            uses = graph.ops if graph else ()
            tests = {line: use.test for use in uses for line in use.lines}
            origins = {line: one for use in uses for line, one in zip(use.lines, use.origins, strict=False)}
            self._read[name] = (
                Lowering(stablehlo, lowered, origins, lambda line: self._alone(tests.get(line), dialect))
                if stablehlo and lowered
                else None
            )
        return self._read[name]

    def _alone(self, key: Key | None, dialect: Dialect) -> tuple[str, ...]:
        """Returns the ops that a one-op program's op became."""
        test = self._view.test(key)
        lowering = test and self.of_test(test, dialect)
        landing = lowering.landing(self.op_line(test) or 0) if test and lowering else None
        return landing.ops if landing and landing.fate == "lowered" else ()


def describe_landing(landing: Landing | None, dialect: Dialect) -> str:
    """Says what became of an op, or returns "" if it was lowered in the usual way."""
    level = labels.STAGES[dialect]
    if landing is None:
        return f"This {level} does not say where the op went."
    op = "".join(landing.ops[:1])
    neighbour = f" The nearest is {op}." if op else ""
    return {
        "lowered": "",
        "grown": f"Most likely fused with its neighbours: alone it becomes other {level} ops than these.",
        "merged": f"Merged with an equal op: one {op} serves both.",
        "fused": f"Fused with other ops. Its work is most likely in {op}.",
        "folded": f"Folded away or into a neighbour: it has no {level} op of its own.{neighbour}",
    }[landing.fate]
