"""Builds the data that the page's script reads: the tree, each module's ops, and every file, compressed."""

import base64
import zlib

import msgspec
from msgspec import Struct

from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.outdir import layout
from ttchop.records.depths import Evidence
from ttchop.records.run import Module, Origin, Signature, Status, UniqueModule
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.report import labels
from ttchop.report.backtrace import tidy
from ttchop.report.html.spots import Spot, failing_spots, op_spots
from ttchop.report.lowerings import DIALECTS, Lowerings
from ttchop.report.view import OpResult, ProgramOutcome, View
from ttchop_cache.digests import Key

# Small files compress far better together, but a chunk is unpacked whole to show one of them.
_CHUNK = 1024**2
_LARGEST_FILE = 16 * 1024**2


def _compressed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 3)).decode()


class EmbeddedFiles:
    """The files inside a page, packed into chunks. One that is added twice is held once."""

    def __init__(self) -> None:
        self.chunks = [bytearray()]
        self.places: list[tuple[int, int, int]] = []  # chunk, start, end
        self._numbers: dict[bytes, int] = {}

    def add(self, data: bytes | None) -> int | None:
        """Adds a file, and returns its index in `places`. None stands for no file."""
        if data is None:
            return None
        if data not in self._numbers:
            self._numbers[data] = len(self.places)
            if len(self.chunks[-1]) >= _CHUNK:
                self.chunks.append(bytearray())
            chunk = self.chunks[-1]
            start = len(chunk)
            chunk += data[:_LARGEST_FILE]
            if len(data) > _LARGEST_FILE:
                chunk += b"\n// Cut here: the whole file is in the output folder.\n"
            self.places.append((len(self.chunks) - 1, start, len(chunk)))
        return self._numbers[data]


class Tab(Struct):
    """A file as the viewer offers it."""

    key: str
    label: str
    file: int


class PageTest(Struct):
    """A tested program, with its verdict and files."""

    types: str
    attributes: str
    kind: str | None
    evidence: Evidence | None
    message: str
    trace: str
    numbers: str
    seconds: float
    tabs: list[Tab]
    spots: dict[str, Spot]  # by tab: where the op is among its constants and markers


class PageUse(Struct):
    """One occurrence of an op, with its lines in the graph at each level."""

    module: str
    torch_op: str | None
    source: str | None
    spots: dict[str, Spot]


class PageOp(Struct):
    """A unique op of one graph. `test` is an index into `PageData.tests`."""

    op: str
    graph: int
    test: int | None
    outcome: ProgramOutcome
    uses: list[PageUse]


class PageGraph(Struct):
    """One graph of a unique module. `test` is an index into `PageData.tests`."""

    backward: bool
    test: int | None
    outcome: ProgramOutcome
    numbers: list[str]


class PageUnit(Struct):
    """A unique module, with its graphs, ops and files."""

    id: str
    occurrences: tuple[str, ...]
    status: Status
    evidence: Evidence | None
    signature: Signature
    error: str | None
    error_line: str
    fallbacks: tuple[Origin, ...]
    findings: list[str]
    graphs: list[PageGraph]
    ops: list[PageOp]
    tabs: list[Tab]


class PageFinding(Struct):
    """A finding, with the files of its reproducer."""

    id: str
    title: str
    kind: str
    fails: bool
    modules: tuple[str, ...]
    tabs: list[Tab]
    spots: dict[str, Spot]  # by tab: where it fails


class PageData(Struct):
    """All that the page's script reads, but for the contents of files."""

    modules: tuple[Module, ...]
    units: list[PageUnit]
    tests: list[PageTest]
    findings: list[PageFinding]
    files: list[tuple[int, int, int]]
    statuses: dict[Status, str]
    evidence: dict[Evidence, str]
    sharded: bool  # so no op has a test of its own


class PageDataBuilder:
    """Builds one model's `PageData`. `written` holds the other files of the model's folder, by path."""

    def __init__(self, view: View, lowerings: Lowerings, written: dict[str, bytes]) -> None:
        self._view = view
        self._lowerings = lowerings
        self._folders: dict[str, dict[str, bytes]] = {}
        for path, data in written.items():
            folder, _, name = path.rpartition("/")
            self._folders.setdefault(folder, {})[name] = data
        self._files = EmbeddedFiles()
        self._test_numbers: dict[Key | None, int] = {key: n for n, key in enumerate(view.analysis.tests)}

    def build(self) -> tuple[str, list[str]]:
        """Returns the data and the chunks of files, each compressed and in base64."""
        analysis = self._view.analysis
        findings = []
        for one in analysis.findings:
            files = self._folders.get(layout.repro_folder(one), {})
            tabs = self._tabs([(name, name, data) for name, data in files.items() if name != VALUES_FILE])
            findings.append(
                PageFinding(
                    id=one.id,
                    title=labels.finding_title(one),
                    kind=one.kind,
                    fails=one.fails,
                    modules=one.modules,
                    tabs=tabs,
                    spots=failing_spots(self._view, self._lowerings, one),
                )
            )
        data = PageData(
            modules=analysis.modules,
            units=[self._unit(unit) for unit in analysis.units],
            tests=[self._test(test) for test in analysis.tests.values()],
            findings=findings,
            files=self._files.places,
            statuses=labels.STATUSES,
            evidence=labels.EVIDENCE,
            sharded=analysis.sharding is not None,
        )
        return _compressed(msgspec.json.encode(data)), [
            _compressed(bytes(chunk)) for chunk in self._files.chunks
        ]

    def _tabs(self, files: list[tuple[str, str, bytes | None]]) -> list[Tab]:
        """Embeds files, given as key, label and contents, and returns a tab for each that exists."""
        added = ((key, label, self._files.add(data)) for key, label, data in files)
        return [Tab(key, label, number) for key, label, number in added if number is not None]

    def _test(self, test: Test) -> PageTest:
        verdict, blob = test.verdict, self._view.blobs.data
        is_op = test.program.op != WHOLE_GRAPH  # a graph's files are its unit's
        files = [
            ("stablehlo", "StableHLO", blob(test.program.text)),
            ("ttir", "TTIR", blob(verdict.ttir)),
            ("ttnn", "TTNN", blob(verdict.ttnn)),
            ("log", "Log", blob(verdict.log) or None),
        ]
        return PageTest(
            types=labels.types(test.program),
            attributes=test.program.attributes,
            kind=verdict.kind,
            evidence=verdict.evidence,
            message=verdict.message,
            trace=tidy(verdict.trace) or verdict.message,
            numbers=labels.numbers(verdict.numbers) if verdict.numbers else "",
            seconds=round(sum(verdict.seconds.values()), 3),
            tabs=self._tabs(files) if is_op else [],
            spots=self._spots_alone(test) if is_op else {},
        )

    def _unit(self, unit: UniqueModule) -> PageUnit:
        view, blob = self._view, self._view.blobs.data
        files = [("aten", "ATen", blob(unit.aten))]
        for number, graph in enumerate(unit.graphs):
            suffix = f" {number}" if len(unit.graphs) > 1 else ""
            files.append((f"stablehlo{number}", f"StableHLO{suffix}", blob(graph.text)))
            if test := view.test(graph.test):
                files.append((f"ttir{number}", f"TTIR{suffix}", blob(test.verdict.ttir)))
                files.append((f"ttnn{number}", f"TTNN{suffix}", blob(test.verdict.ttnn)))
        logs = self._folders.get(layout.unit_folder(unit), {})
        files += [(name, name, logs.get(name)) for name in ("run.log", "op_by_op.log")]
        graphs = [
            PageGraph(
                backward=graph.backward,
                test=self._test_numbers.get(graph.test),
                outcome=view.graph_outcome(unit, graph),
                numbers=[labels.numbers(comparison) for comparison in graph.numbers],
            )
            for graph in unit.graphs
        ]
        return PageUnit(
            id=unit.id,
            occurrences=unit.occurrences,
            status=unit.status,
            evidence=unit.evidence,
            signature=unit.signature,
            error=unit.error,
            error_line=view.export_failure(unit),
            fallbacks=unit.fallbacks,
            findings=[finding.id for finding in view.findings(unit)],
            graphs=graphs,
            ops=[self._op(unit, result) for result in view.ops(unit)],
            tabs=self._tabs(files),
        )

    def _op(self, unit: UniqueModule, result: OpResult) -> PageOp:
        use = result.use
        graph = unit.graphs[result.graph]
        lowerings = {dialect: self._lowerings.of_graph(graph, dialect) for dialect in DIALECTS}
        uses = [
            PageUse(
                module=origin.module,
                torch_op=origin.torch_op,
                source=origin.source,
                spots=op_spots(line, lowerings),
            )
            for origin, line in zip(use.origins, use.lines, strict=False)
        ]
        return PageOp(
            op=use.op,
            graph=result.graph,
            test=self._test_numbers.get(use.test),
            outcome=result.outcome,
            uses=uses,
        )

    def _spots_alone(self, test: Test) -> dict[str, Spot]:
        """Returns the lines of the op itself in a one-op program, at each level."""
        line = self._lowerings.op_line(test)
        lowerings = {dialect: self._lowerings.of_test(test, dialect) for dialect in DIALECTS}
        return op_spots(line, lowerings) if line else {}
