"""The saved run: every report and diff is a function of this record and the blobs it names.

A saved run must open in every later release. Add fields with defaults; for any other change raise
RUN_FORMAT and migrate.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ttchop.records.depths import Evidence, Stage, reaches, weakest
from ttchop.records.front_ends import FrontEndInfo, front_end_info
from ttchop.records.kinds import KINDS, Kind, KindInfo
from ttchop.records.memory import Memory, MemoryUse
from ttchop.records.module_paths import ModulePath
from ttchop.records.options import KnownFailure, Options
from ttchop.records.sharding import Collective, OpSharding, Sharding
from ttchop.records.targets import TargetInfo, target_info
from ttchop.records.verdict import AtenCall, Comparison, Test, Verdict
from ttchop.records.vetted import Vetted
from ttchop.records.workaround import Rejection, Workaround
from ttchop_cache.digests import Digest, Key

RUN_FORMAT = 1

# The reason of an untested call that a card would not compute either. Saved runs hold these very words.
DEAD_CODE = "its result reaches no graph"

Status = Literal["success", "inherited_success", "failed", "ir_export_failed", "skipped"]
PASSING: tuple[Status, ...] = ("success", "inherited_success")
FAILING: tuple[Status, ...] = ("failed", "ir_export_failed")

# Why parts of a model have no verdict.
OUT_OF_TIME = "the time budget ran out"
INTERRUPTED = "the build was interrupted"
OVER_SIM_BUDGET = "the simulator's budget ran out"
MACHINE_FAILED = "this machine failed during a test"
NO_EVIDENCE = "this target cannot test it"


class Toolchain(Struct, frozen=True, kw_only=True):
    """Who judged."""

    front_end: str  # a key of FRONT_ENDS
    target: str  # never "auto"
    arch: str  # blackhole, wormhole or cpu; "unknown" where a card does not say
    plugin: str  # for people: "jax-tt-plugin 0.1.0 (community build)"
    parts: dict[str, str]  # each part's version or digest; a variable is "$NAME", with a digest
    stands_for: str | None = None  # the target that was asked for, if the mock of its chip judged


class Origin(Struct, frozen=True, omit_defaults=True):
    """Where an op came from."""

    module: ModulePath  # the deepest module that was running
    torch_op: str | None = None  # aten::cummax
    source: str | None = None  # model.py:14


class OpUse(Struct, frozen=True):
    """One unique op of a graph."""

    test: Key | None  # a key of Analysis.tests; None if it got no verdict
    op: str
    origins: tuple[Origin, ...]  # one for each occurrence
    lines: tuple[int, ...]  # the same occurrences' lines in the graph's text, from 1


class ModuleGraph(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One graph of a module. A host fallback or `.item()` starts another."""

    text: Digest  # canonical StableHLO
    test: Key | None  # the whole graph's key in Analysis.tests
    ops: tuple[OpUse, ...]
    backward: bool = False
    numbers: tuple[Comparison, ...] = ()  # on the module's real inputs and weights, one per level
    together: Memory | None = None  # in the fullest of several graphs: the account of them all


class Signature(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A module call as unique_modules.json shows it: shapes like 1x3x224x224, dtypes like float32."""

    input_shapes: tuple[str, ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_shapes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    parameters: dict[str, object] = {}  # kernel_size, bias and the like, as JSON values


class UniqueModule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A unique module: all the calls that behave alike. Modules never called have units too."""

    id: str  # mod_004_conv1; safe as a file name
    key: Key  # the module key, which holds no path of the module's own; "" if never called
    class_name: str
    occurrences: tuple[ModulePath, ...]  # origins below are those of the first
    signature: Signature
    status: Status
    evidence: Evidence | None = None
    graphs: tuple[ModuleGraph, ...] = ()  # empty unless this unit itself was exported
    fallbacks: tuple[Origin, ...] = ()
    aten: Digest | None = None  # the ATen calls, one a line: "%2, %3 = aten.op.overload(%0, 1) : types"
    log: Digest | None = None  # what the export printed
    error: str | None = None  # the trace of a failed export


class Module(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One path of the module tree."""

    path: ModulePath
    parent: ModulePath | None
    class_name: str
    container: bool = False
    status: Status
    evidence: Evidence | None = None
    units: tuple[str, ...] = ()  # UniqueModule ids; several if it was called in several ways
    note: str = ""  # why it was skipped


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One cause, with every place it shows."""

    id: str  # from the cause alone, so it is stable across runs; safe as a file name
    kind: Kind
    fails: bool  # False for inconclusive, isolated_only and an allowed cpu_fallback
    op: str | None  # stablehlo.reduce_window, WHOLE_GRAPH, or None where there is no IR
    torch_op: str | None
    modules: tuple[ModulePath, ...]  # the deepest modules that own it
    source: str | None  # that of the first origin
    origins: tuple[Origin, ...]
    message: str
    trace: str = ""
    stage: Stage | None = None
    backward: bool = False
    tests: tuple[Key, ...] = ()  # keys of Analysis.tests; the first is the one to reproduce
    shrunk: Key | None = None  # a key of Analysis.tests: a short chain that fails like the whole graph
    aten: AtenCall | None = None
    ttnn_script: Digest | None = None  # only in runs of the first release: from the plugin's generator
    numbers: Comparison | None = None
    lowered_away: bool | None = None  # if it fails only alone: whether the TTNN around it lacks the op
    behind: tuple[str, ...] = ()  # it shows only with the workarounds of these findings
    shardings: tuple[OpSharding, ...] = ()  # on several chips, those that met at its op
    stand_ins: bool = False  # in a copy for others: its program or its call has other numbers

    @property
    def info(self) -> KindInfo:
        """Its kind's row in the table."""
        return KINDS[self.kind]

    @property
    def export_differs(self) -> bool:
        """Whether the numbers went wrong from PyTorch to StableHLO, before the compiler saw the graph."""
        return self.numbers is not None and self.numbers.level == "export"


class Untested(Struct, frozen=True):
    """An ATen call of the model's that computes, and is neither in a tested graph nor a host fallback."""

    module: ModulePath
    torch_op: str  # aten::cummax
    source: str | None
    reason: str


class GraphBreak(Struct, frozen=True):
    """A place at which one of the model's graphs ends, and Python or the host takes over."""

    module: ModulePath
    source: str | None
    reason: str


class Snippet(Struct, frozen=True):
    """A source line with its neighbours."""

    first_line: int
    lines: tuple[str, ...]


class Provenance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the model was made of, so that a diff can name a cause. Comments and layout do not count."""

    files: dict[str, str] = {}  # source and data files, relative to the model's folder -> digest
    functions: dict[str, str] = {}  # "model.py::Block.forward" -> digest
    packages: dict[str, str] = {}  # imported distributions other than the toolchain -> version
    variables: dict[str, str] = {}  # those the model's own code read -> digest


class Unfinished(Struct, frozen=True, omit_defaults=True):
    """How far a build had got when it was stopped. Programs that it had not yet found are not counted."""

    interrupted: bool  # else a budget ran out, or the machine failed
    tested: int  # programs with a verdict at the depth that was asked for
    left: int
    machine_failed: bool = False  # it gave some tests no verdict, and ModelRun.error says why
    # If --sim-budget ran out: the estimated seconds of what is left, and of its longest program.
    sim_seconds: float | None = None
    longest_sim_seconds: float | None = None


class WorkaroundSearch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What --try-workarounds found. Diffs, known failures and the exit code take no notice of it."""

    found: dict[str, Workaround] = {}  # by finding id
    rejected: dict[str, tuple[Rejection, ...]] = {}  # by the id of each finding that had its turn
    hidden: tuple[Finding, ...] = ()  # the failures that show only with workarounds
    tests: dict[Key, Test] = {}  # those of `hidden`
    snippets: dict[str, Snippet] = {}
    failures_left: int = 0  # with all the workarounds applied
    evidence: Evidence | None = None  # that of the model with them, if it passes
    stopped: str = ""  # why the search did not get to its end


class Analysis(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One model's result. A build that changes nothing reuses it whole."""

    model_class: str
    model: str  # model.py::load_model without its folder, or the names of the IR inputs
    command: tuple[str, ...]  # the `ttchop build` that gives this result, from the model's folder
    analysed_at: str  # ISO 8601, with its zone
    hostname: str
    system: str = ""  # the operating system and the processor, for a bug report
    options: Options
    toolchain: Toolchain
    provenance: Provenance
    modules: tuple[Module, ...]  # parents first; the first is ROOT
    units: tuple[UniqueModule, ...]
    tests: dict[Key, Test]
    findings: tuple[Finding, ...]  # those that fail come first
    untested: tuple[Untested, ...] = ()
    graph_breaks: tuple[GraphBreak, ...] = ()
    memory_use: dict[ModulePath, MemoryUse] = {}  # in the account that runs/memory.py chooses
    sharding: Sharding | None = None  # on several chips, where every memory account is that of one
    collectives: tuple[Collective, ...] = ()  # those that move the most come first
    snippets: dict[str, Snippet] = {}  # by source
    seconds: dict[str, float] = {}  # wall time by stage, of the build that did the work
    notes: tuple[str, ...] = ()  # limits of this result that its reader must know
    weightless: bool = False  # the model had no real values
    complete: bool = True  # False if parts have no verdict at any depth. See `why_incomplete`
    unfinished: Unfinished | None = None  # with `complete`, what is left has its verdict of depth fit
    workarounds: WorkaroundSearch | None = None
    vetted: Vetted = ()

    @property
    def front_end_info(self) -> FrontEndInfo:
        """What the front end of this result could do."""
        return front_end_info(self.toolchain.front_end)

    @property
    def target_info(self) -> TargetInfo:
        """What the target of this result could do. The original ttchop always went through the harness."""
        return target_info(self.toolchain.target, bool(self.options.harness) or self.front_end_info.original)

    @property
    def missed(self) -> list[Untested]:
        """The untested calls that are not dead code."""
        return [one for one in self.untested if one.reason != DEAD_CODE]

    @property
    def dead_code(self) -> list[Untested]:
        return [one for one in self.untested if one.reason == DEAD_CODE]

    @property
    def compile_only(self) -> bool:
        """Whether a system descriptor stood in for the device. The harness can have one beside a card."""
        return bool(self.options.system_desc) and not self.target_info.uses_cards

    @property
    def tested(self) -> bool:
        """Whether every part that was asked for got a verdict: the root, or with --module some module."""
        asked = self.modules if self.options.module or self.front_end_info.original else self.modules[:1]
        return self.complete and any(module.status != "skipped" for module in asked)

    @property
    def why_incomplete(self) -> str:
        """Why the build did not do all that was asked, if it did not."""
        if self.unfinished and self.unfinished.interrupted:
            return INTERRUPTED
        if self.unfinished and self.unfinished.machine_failed:
            return MACHINE_FAILED
        return OUT_OF_TIME if not self.unfinished or self.unfinished.sim_seconds is None else OVER_SIM_BUDGET

    @property
    def finished(self) -> bool:
        """Whether the build did all that was asked, to the depth that was asked."""
        return self.complete and self.unfinished is None

    @property
    def required(self) -> Evidence | None:
        """The evidence that a pass needs. The original ttchop knew no such demand."""
        return None if self.front_end_info.original else self.options.required_on(self.target_info)

    @property
    def decided(self) -> bool:
        """Whether all of the model that does not fail has the evidence that is required."""
        shown: list[Evidence | None] = [
            module.evidence for module in self.modules if module.evidence or module.note == NO_EVIDENCE
        ]
        # These two count also in a module that fails, whose failure may be a known one.
        undecided = (key for finding in self.findings if not finding.info.decided for key in finding.tests)
        shown += [self.tests[key].verdict.least_evidence for key in undecided if key in self.tests]
        shown += ["fits"] if self.unfinished else []
        return self.tested and all(reaches(evidence, self.required) for evidence in shown)

    @property
    def passed(self) -> bool:
        return self.decided and not any(finding.fails for finding in self.findings)

    @property
    def evidence(self) -> Evidence | None:
        return weakest([module.evidence for module in self.modules if module.evidence])

    def verdict(self, key: Key | None) -> Verdict | None:
        return self.tests[key].verdict if key in self.tests else None

    def first_test(self, finding: Finding) -> Test | None:
        return self.tests.get(finding.tests[0]) if finding.tests else None

    def with_hidden(self) -> "Analysis":
        """Returns it as reports list it, with the failures that workarounds uncovered among its findings."""
        if not (search := self.workarounds) or not search.hidden:
            return self
        failures = sum(finding.fails for finding in self.findings)
        return replace(
            self,
            findings=(*self.findings[:failures], *search.hidden, *self.findings[failures:]),
            tests=search.tests | self.tests,
            snippets=search.snippets | self.snippets,
        )

    def blobs(self) -> Iterator[Digest]:
        """Every blob that a report of this result can need."""
        named: list[Digest | None] = [finding.ttnn_script for finding in self.findings]
        for unit in self.units:
            named += [unit.aten, unit.log, *(graph.text for graph in unit.graphs)]
        for test in (self.tests | (self.workarounds.tests if self.workarounds else {})).values():
            named += [test.program.text, *test.verdict.blobs()]
        return filter(None, dict.fromkeys(named))


class Work(Struct, kw_only=True):
    """What a build did and what it reused. Ops count programs, whole graphs included."""

    captured: bool = False
    modules_exported: int = 0
    modules_reused: int = 0
    ops_tested: int = 0
    ops_reused: int = 0
    calls_traced: int = 0  # the exported modules and the children that the front end had to read
    calls_linked: int = 0  # the calls of children for which a template stood


class KnownOutcome(Struct, frozen=True, omit_defaults=True):
    """What became of a known failure in this run."""

    entry: KnownFailure
    state: Literal["fails", "passes", "differs", "not_tested"]
    findings: tuple[str, ...] = ()  # Finding ids: those it excuses, or those that it now fails as
    note: str = ""  # why it was not tested, or what is amiss with one that fails


class ModelRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One model in one run. `error` says why it has no analysis, or one that the machine cut short."""

    name: str  # its name in ttchop.toml, else its class
    analysis: Analysis | None
    work: Work
    seconds: dict[str, float] = {}  # wall time by stage, in this build
    known: tuple[KnownOutcome, ...] = ()
    error: str | None = None
    exit_code: int = 0  # with `error`: 2 for bad input, 3 for the tool, 0 if the build did not get to it
    load_timed_out: float | None = None  # with `error`: the limit that the load ran into, in seconds
    spent_budget: float | None = None  # the --model-budget that cut its build short, in seconds
    required: Evidence | None = None  # with no analysis: what a pass would have needed

    @property
    def tickets(self) -> dict[str, str]:
        """The ticket of each finding that a known failure excuses, by finding id. The first entry wins."""
        excusing = [known for known in reversed(self.known) if known.state == "fails"]
        return {name: known.entry.ticket for known in excusing for name in known.findings}

    @property
    def blocking(self) -> list[Finding]:
        """The findings that fail the run: those that no known failure excuses."""
        excused = self.tickets
        findings = self.analysis.findings if self.analysis else ()
        return [finding for finding in findings if finding.fails and finding.id not in excused]

    @property
    def decided(self) -> bool:
        """Whether all of the model that does not fail has the evidence that is required."""
        return self.analysis is not None and self.analysis.decided

    @property
    def passed(self) -> bool:
        return self.decided and not self.blocking

    @property
    def undecided(self) -> bool:
        """Whether it neither passed, failed nor ended in an error."""
        return not (self.decided or self.blocking or self.exit_code)


class Git(Struct, frozen=True):
    """The checkout that holds the model."""

    commit: str
    dirty: bool


class Run(Struct, frozen=True, kw_only=True):
    """One build, immutable."""

    format: int = RUN_FORMAT
    id: str  # 20261225-063000-1a2b3c, in UTC
    created: str  # ISO 8601 in UTC, to the microsecond: the order of runs
    version: str  # ttchop's
    subject: str  # what `latest` ranges over: the absolute file.py::function, IR paths or ttchop.toml
    suite: bool = False
    git: Git | None = None
    models: tuple[ModelRun, ...]
    project: str = ""  # the folder of the project that it was built in
    redacted: bool = False  # it is a copy for others, without the models' values

    @property
    def passed(self) -> bool:
        return all(model.passed for model in self.models)

    @property
    def undecided(self) -> bool:
        """Whether undecided models are all that keeps it from passing."""
        return not self.passed and all(model.passed or model.undecided for model in self.models)

    @property
    def evidence(self) -> Evidence | None:
        found = [model.analysis.evidence for model in self.models if model.analysis]
        return weakest([evidence for evidence in found if evidence])

    def blobs(self) -> set[Digest]:
        return {blob for model in self.models if model.analysis for blob in model.analysis.blobs()}
