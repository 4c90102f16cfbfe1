"""The real engine and store, with a worker that plays a recorded capture and a scripted pool."""

from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from tests.engine import record
from ttchop.deps import files
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Listener, OutOfTimeError, Settings
from ttchop.engine.context.state import BuildState
from ttchop.engine.model import build_model
from ttchop.engine.op_list import OpTests
from ttchop.frontends import messages
from ttchop.records.depths import DEPTHS, skips_kernels
from ttchop.records.export import Export
from ttchop.records.job import Result
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Target
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop_cache import key_of

REFUSED = Verdict(stage="stablehlo", kind="unsupported", message="failed to legalize")
NO_MEMORY = Verdict(stage="compiled", kind="out_of_memory", message="cannot allocate 4096 B")
WRONG = Verdict(stage="ran", kind="mismatch", message="PCC is 0.5")
UNDECIDED = Verdict(stage="compiled", kind="inconclusive", evidence="compiled", message="not in this build")


def holding(op, verdict):
    """A rule: every program that holds this op gets the verdict."""
    return lambda job: verdict if f"stablehlo.{op}" in job.text else None


def alone(op, verdict):
    """A rule: the op gets the verdict when it is tested alone."""
    return lambda job: verdict if job.program.op == f"stablehlo.{op}" else None


def at(depth, rule):
    """A rule that holds only for the tests at one depth."""
    return lambda job: rule(job) if job.depth == depth else None


def graphs_holding(op, verdict):
    """A rule: every whole graph that holds this op gets the verdict."""
    return lambda job: holding(op, verdict)(job) if job.program.op == WHOLE_GRAPH else None


class Script:
    """One model on one store. Tests set its attributes between builds, and read what the last build did."""

    def __init__(self, store, folder, model):
        self.store = store
        self.recorded = record.load(model)
        self.file = folder / "model.py"
        self.file.write_text("# first")
        self.rules = []  # each gives a job's Verdict, Result or error, or None to leave it to the next
        self.plugin = "first"
        self.log = []
        self.edited = set()  # the recorded keys that have changed
        self.edited_parts = {}  # recorded key -> the part of it that has changed
        self.stale = {}  # recorded key -> why the worker refuses its stored export
        self.on_load = lambda spec: None
        self.on_export = lambda path: None
        self.time_is_up = lambda: False

    def edit(self, *keys):
        """Changes the model's file, and with it these module keys."""
        self.file.write_text(self.file.read_text() + "!")
        self.edited |= set(keys)

    def spec(self, **options):
        model, inputs = (f"{self.file}::{name}" for name in ("load_model", "get_inputs"))
        return ModelSpec(model=model, inputs=inputs, options=Options(**{"target": "mock"} | options))

    def session(self, settings=None):
        self.exported, self.jobs, self.sent, self.told = [], [], [], []
        self.edits_told, self.closed = [], 0
        return ScriptedSession(self, settings or Settings(), self.store)

    def build(self, settings=None, **options):
        self.state = BuildState()
        with self.session(settings) as session:
            return build_model(session, self.spec(**options), self.state)

    def list_ops(self, **options):
        with self.session() as session:
            return OpTests(session, self.spec(**options)).listed

    @property
    def work(self):
        """(captured, exported, tested), after checking that the counters say what was really done."""
        work = self.state.work
        assert len(set(self.sent)) == len(self.sent), "a test was made twice"
        assert work.ops_tested == len({job.program for job in self.jobs})
        return work.captured, work.modules_exported, work.ops_tested


class ScriptedSession(Session):
    def __init__(self, script, settings, store):
        listener = Listener()
        listener.found = lambda text: script.told.append((len(script.jobs), text))
        listener.edited = lambda text: script.edits_told.append((list(script.exported), text))
        listener.line = script.log.append
        super().__init__(store, settings, listener)
        self._script = script

    @property
    def servers(self):
        return RecordedWorker(self._script)

    def target(self, options, variables=None):
        parts = {"plugin": self._script.plugin, "simulator": "scripted"}
        parts |= {f"${name}": str(value) for name, value in (variables or {}).items()}
        target = Target(name=options.target, arch="blackhole", plugin=None, label="scripted", parts=parts)
        target = replace(target, variables=variables or {})
        if target.info.has_mock and skips_kernels(options.depth):
            return replace(target, name="mock", stands_for=target.name)
        return target

    def pool(self, target, runs):
        return ScriptedPool(self._script, target)

    def time_left(self):
        if self.interrupted or self._script.time_is_up():
            raise OutOfTimeError


class ScriptedPool:
    def __init__(self, script, target):
        self._script = script
        self._name, self._info = target.name, target.info

    def submit(self, job):
        self._script.jobs.append(job)
        self._script.sent.append((self._name, job.depth, job.program))
        answer = next(filter(None, (rule(job) for rule in self._script.rules)), None) or self._passed(job)
        future = Future()
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer if isinstance(answer, Result) else Result(verdict=answer))
        return future

    def _passed(self, job):
        depth = DEPTHS[job.depth]
        evidence = self._info.strongest_evidence(job.depth) if job.tolerance else depth.evidence
        return Verdict(stage=depth.stage, evidence=evidence)


class RecordedWorker:
    """Stands for the model's servers, and for the worker that they fork."""

    def __init__(self, script):
        self._script = script
        self._recorded = script.recorded

    def start(self, spec, exporter):
        pass

    def close(self, told_all):
        self._script.closed += 1

    def load(self, request, answer, state, time_left, limit):
        def key(recorded):
            return key_of(request.parts | {"recorded": recorded, "edited": str(recorded in script.edited)})

        def with_parts(recorded, group):
            part = script.edited_parts.get(recorded)
            return replace(group, parts={part: "edited"}) if part else group

        script, capture = self._script, self._recorded.capture
        script.request, self._time_left = request, time_left
        script.on_load(request.spec)
        path = str(script.file)
        return self, replace(
            capture,
            calls=tuple(replace(call, key=key(call.key)) for call in capture.calls),
            groups={key(recorded): with_parts(recorded, group) for recorded, group in capture.groups.items()},
            manifest=Manifest(files={path: files.state(path)}),
        )

    def ask(self, request, expected):
        self._time_left()
        if isinstance(request, messages.Quote):
            return {}
        if isinstance(request, messages.HashValues):
            return "the values"
        call = self._recorded.capture.calls[request.call]
        exported = self._recorded.exports[call.key]
        if isinstance(request, messages.CheckExport):
            why = self._script.stale.get(call.key)
            valid = replace(exported, export=request.export)
            return messages.Exported(Export(), stale=(why,)) if why else valid
        if request.samples:
            for index in range(len(exported.export.graphs)):
                Path(request.samples, str(index)).touch()
        else:
            self._script.exported.append(call.path)
        blobs = {name: self._recorded.texts[name].encode() for name in exported.export.blobs()}
        return self._script.on_export(call.path) or replace(exported, blobs=blobs)


def statuses(analysis):
    """Each path's status, with its evidence or its note."""
    return {one.path: (one.status, one.evidence or one.note) for one in analysis.modules}


def found(analysis):
    """Each finding as (kind, op, modules...)."""
    return [
        (one.kind, one.op and one.op.removeprefix("stablehlo."), *one.modules) for one in analysis.findings
    ]
