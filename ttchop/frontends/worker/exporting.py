"""Answers the requests about one module call in a replay: its export, its state and its values."""

import importlib
import os
import random
import tempfile
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ttchop.deps.worker.recorder import Recorder
from ttchop.errors import InputError, ToolError
from ttchop.frontends import messages
from ttchop.frontends.messages import DeviceLease, Exported
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code import kernels
from ttchop.frontends.worker.code.source import Sources
from ttchop.frontends.worker.file_positions import FilePositions
from ttchop.frontends.worker.link_tries import trace_linked
from ttchop.frontends.worker.load.shard_specs import ShardedModel
from ttchop.frontends.worker.reuse import freshness
from ttchop.frontends.worker.serving import export_in_subprocess
from ttchop.frontends.worker.tensors.generators import generator_states
from ttchop.frontends.worker.trace.attributes import MOVED_NOTE, Place, mixes_devices, places_to_try
from ttchop.frontends.worker.trace.lazy import FirstPass, LazyExport, TracePlan
from ttchop.records.export import Export, ExportOrigin, Reads
from ttchop.records.linking import Linking
from ttchop.records.manifest import Manifest
from ttchop.records.module_paths import ROOT
from ttchop.records.packing import unpack
from ttchop.records.sharding import NamedSpec
from ttchop.records.vetted import in_both
from ttchop_cache import digest


class ExportCall(Struct, tag=True):
    """Asks for the call's export, with the state of its dependencies. The answer is Exported."""

    first_pass: FirstPass
    samples: str | None
    lease: DeviceLease | None
    provenance: str
    linking: Linking | None


class StateOfCall(Struct, tag=True):
    """Asks for the present state of an export's dependencies, by label."""

    reads: Reads
    provenance: str


class HashCall(Struct, tag=True):
    """Asks for a digest of the values of the call's inputs and weights."""


class ListSpecs(Struct, tag=True):
    """Asks for the specs of the call's tensors, by their place."""


class CallExporter:
    """Answers those requests. It loads the front end's backend, so it is made in the replays' parent."""

    def __init__(
        self,
        load: messages.Load,
        recorder: Recorder,
        scratch: Path,
        moved_with_to: bool,
        sharded: ShardedModel,
    ) -> None:
        self._sharded = sharded
        self._load = load
        self._moved_with_to = moved_with_to
        self._recorder = recorder
        self._scratch = scratch
        self._sources = Sources(load.folder, recorder.sources)
        with recorder.paused():  # the keys hold the backend by its content
            self._exporter: type[LazyExport] = importlib.import_module(load.exporter).EXPORTER
            self._exporter.load_backend()
        os.environ["PJRT_DEVICE"] = "CPU"  # a backend may choose the card, which only a lease may open

    def __call__(self, call: LiveCall, encoded: bytes) -> object:
        request = unpack(encoded, ExportCall | StateOfCall | HashCall | ListSpecs)
        if isinstance(request, ListSpecs):
            return self._specs(call)
        if isinstance(request, HashCall):
            return freshness.values_digest(call.tensors, call.host_copies)
        if isinstance(request, StateOfCall):
            return self._state(request.reads, call, request.provenance)
        linking, notes = request.linking, []
        if linking and (reads := linking.skeleton and linking.skeleton.reads):
            changed = freshness.changed_state(reads, self._state(reads, call, request.provenance))
            notes = [f"it was read again, as {line}" for line in changed[:1]]
            linking = replace(linking, skeleton=None) if changed else linking
        made = self._export(call, replace(request, linking=linking))
        if made.linked:
            made.linked.notes[:0] = notes
            if (skeleton := made.linked.skeleton) and (reads := skeleton.reads):
                reads = replace(reads, state=self._state(reads, call, request.provenance))
                made.linked.skeleton = replace(skeleton, reads=reads)
        if reads := made.export.reads:  # the trace changed its own process, and not this one
            reads = replace(reads, state=self._state(reads, call, request.provenance))
        return replace(made, export=replace(made.export, reads=reads))

    def _specs(self, call: LiveCall) -> dict[int, NamedSpec]:
        """Returns the specs of a call's tensors, by their place."""
        specs, sharding = self._sharded.specs, self._sharded.sharding
        if sharding and sharding.source == "data" and call.path != ROOT:
            raise InputError(
                "--module does not go with --parallel data, which splits the whole model's inputs"
            )
        # With no weights, an input has been replaced by one on the meta device.
        keys = [id(one if id(one) in specs else call.host_copies.value(one)) for one in call.tensors]
        if call.path == ROOT and (lost := [specs[key] for key in specs.keys() - keys if specs[key].spec]):
            raise ToolError(f"{lost[0].name} has a spec, and is not among the tensors that reach the model")
        return {place: specs[key] for place, key in enumerate(keys) if key in specs}

    def _state(self, reads: Reads, call: LiveCall, provenance: str) -> dict[str, str]:
        with self._recorder.paused():
            state = freshness.state_of(reads, call, self._sources, provenance).labels
            # A spec finds its tensor by place, and a set of weights has another order in each process.
            places = {id(one): place for place, one in enumerate(call.tensors)}
            order = [places.get(id(one), -1) for one in call.module.parameters()]
            if order != sorted(order):
                state["the order of the weights"] = digest(repr(order).encode())
            if self._moved_with_to:
                trained_root = call.path == ROOT and self._load.spec.options.backward
                state["the way to the device"] = "`to`, with the inputs as given" if trained_root else "`to`"
            return state | {"the place of plain attributes": " or ".join(self._attribute_places(call))}

    def _attribute_places(self, call: LiveCall) -> tuple[Place, ...]:
        return places_to_try(call, self._load.as_on_a_card, self._moved_with_to)

    def _export(self, call: LiveCall, request: ExportCall) -> Exported:
        """Traces the call forward, and then backward if that is asked for."""

        def trace(plan: TracePlan) -> Exported:
            device = self._exporter.leased_device(request.lease) if request.lease else None
            positions, random_state = FilePositions(), random.getstate()

            def work(journal: str | None = None) -> Exported:
                positions.restore()  # a first try that crashed may have read on
                random.setstate(random_state)  # Python seeds it anew in a fork
                return self._trace(call, replace(plan, journal=journal))

            with tempfile.NamedTemporaryFile(dir=self._scratch) as journal:
                try:
                    again = partial(work, journal.name)
                    made = export_in_subprocess(work, self._scratch, self._load.timeout, device, again)
                finally:
                    positions.restore()
                return _with_crashing_op(made, journal.read(), plan.earlier)

        first, *second = self._attribute_places(call)
        plan = TracePlan(
            first_pass=request.first_pass,
            samples=request.samples,
            training=self._load.spec.options.backward,
            attributes_on_host=first == "host",
            moved_with_to=self._moved_with_to,
            linking=request.linking,
            provenance=request.provenance,
        )
        made = trace_linked(trace, plan)
        if second and mixes_devices(made.export):
            plan = replace(plan, attributes_on_host=second == ["host"])
            made = _with_reads_of(made, trace_linked(trace, plan))
            if first == "host" and not made.export.error:
                made = replace(made, export=replace(made.export, notes=(*made.export.notes, MOVED_NOTE)))
        if plan.training and not made.export.error:
            made = _with_backward(made, trace(replace(plan, backward=True, earlier=made.export)))
        return made

    def _trace(self, call: LiveCall, plan: TracePlan) -> Exported:
        """Makes one trace and lists its dependencies. This runs in the forked process."""
        self._recorder.restart()
        kernels.EXECUTED.clear()
        lazy = self._exporter.kind_for(plan)(call, self._sources, plan, self._recorder)
        before = generator_states()
        export = lazy.run()
        drawn = [name for name, state in generator_states().items() if state != before[name]]
        manifest = self._recorder.manifest()
        reads = freshness.reads_of(
            lazy.executed | kernels.EXECUTED, self._sources, manifest, lazy.tensors.read, drawn
        )
        if lazy.linked and lazy.linked.skeleton:
            lazy.linked.skeleton = replace(lazy.linked.skeleton, reads=reads)
        for part in lazy.parts:
            reads = freshness.joined(reads, part)
            manifest.merge(part.manifest)
        return Exported(replace(export, reads=reads), lazy.blobs, read=manifest, linked=lazy.linked)


def _with_crashing_op(made: Exported, journal: bytes, earlier: Export) -> Exported:
    """Returns an export whose crash, if it had one, is blamed on the op that its journal says was running."""
    error = made.export.error
    if not (error and journal):
        return made
    steps = (*earlier.steps, unpack(journal, ExportOrigin))
    return replace(made, export=replace(made.export, steps=steps, error=replace(error, step=len(steps) - 1)))


def _with_reads_of(first: Exported, second: Exported) -> Exported:
    """Returns the second trace with the dependencies of both. If either's are unknown, so are these."""
    reads, read = None, Manifest()
    for one in filter(None, (first.read, second.read)):
        read.merge(one)
    if first.export.reads and second.export.reads:
        reads = freshness.joined(first.export.reads, second.export.reads)
    return replace(second, export=replace(second.export, reads=reads), read=read)


def _with_backward(forward: Exported, backward: Exported) -> Exported:
    """Returns a forward trace and the backward one that followed it as one export."""
    both = _with_reads_of(forward, backward)
    first, second = forward.export, both.export
    blobs = forward.blobs | backward.blobs
    log = b"\n".join(blobs[name] for name in dict.fromkeys((first.log, second.log)) if name)
    export = replace(
        second,
        graphs=first.graphs + second.graphs,
        steps=max(second.steps, first.steps, key=len),  # a trace that died has none of its own
        fallbacks=first.fallbacks + second.fallbacks,
        untested=first.untested + second.untested,
        breaks=first.breaks + second.breaks,
        error=second.error and replace(second.error, backward=True),
        log=digest(log) if log else None,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
        vetted=in_both(first.vetted, second.vetted),
    )
    return replace(both, export=export, blobs=blobs | ({digest(log): log} if log else {}))
