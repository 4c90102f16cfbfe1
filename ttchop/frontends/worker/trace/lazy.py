"""Traces one module call with torch-xla, forward or backward.

A trace rewrites the model in place and leaves its caches full, so each runs in a forked process of its own.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import torch
from msgspec import Struct
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch_xla import _XLAC

from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.messages import DeviceLease
from ttchop.frontends.worker.blame import call_for_model, fault_in
from ttchop.frontends.worker.capture.forward import autocast_dtype
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.capture.vetting import raised_by_user
from ttchop.frontends.worker.code.source import Sources, Span, as_outermost, file_and_line
from ttchop.frontends.worker.code.tree import ExecutedCode, collecting_code
from ttchop.frontends.worker.patches import Xla
from ttchop.frontends.worker.serving import ExportDevice
from ttchop.frontends.worker.tensors.key_text import returned_tensors
from ttchop.frontends.worker.tensors.reachable import tensors_by_place, tensors_in
from ttchop.frontends.worker.tensors.subclasses import made_like, parts_of
from ttchop.frontends.worker.tensors.weightless import ASSUMED_NOTE
from ttchop.frontends.worker.trace import account
from ttchop.frontends.worker.trace.call_tensors import CallTensors
from ttchop.frontends.worker.trace.evaluators import Evaluator, TorchXlaEvaluator, packed
from ttchop.frontends.worker.trace.identities import Identities
from ttchop.frontends.worker.trace.losses import kept_losses
from ttchop.frontends.worker.trace.origins import OriginTable, TraceOrigin
from ttchop.frontends.worker.trace.placeholders import Placeholders, TracedGraph
from ttchop.frontends.worker.trace.threads import in_new_threads
from ttchop.frontends.worker.trace.tracer import Tracer
from ttchop.ir.worker.graph import Graph
from ttchop.ir.worker.input_values import Packed, write_sample
from ttchop.ir.worker.split import Splitter
from ttchop.records.export import (
    Export,
    ExportBreak,
    ExportError,
    ExportOrigin,
    Fallback,
    Reads,
    SplitGraph,
    UntestedCall,
)
from ttchop.records.linking import Linked, Linking
from ttchop.records.module_paths import ROOT, absolute_path
from ttchop.records.packing import pack
from ttchop.records.run import DEAD_CODE
from ttchop.records.vetted import vetted
from ttchop_cache.digests import Digest

_LONGEST_MESSAGE = 1000

LastGraph = tuple[TracedGraph, list[Packed | None]]  # with PyTorch's value for each result, where known

# Importing torch-xla puts a GRU of its own into torch, and that one cannot run on the CPU.
Xla.GRU.set(getattr(nn.GRU, "_orig", nn.GRU))


class CpuCall(Struct, frozen=True):
    """An ATen call with which the first pass worked out values."""

    torch_op: str
    origin: ExportOrigin
    span: Span


class FirstPass(Struct, frozen=True):
    """What a module call did in the forward pass on the CPU, which its trace is held against."""

    calls: tuple[CpuCall, ...]
    results: dict[str, Packed] = {}  # by place, and only where samples are to be written


class TracePlan(Struct, frozen=True, kw_only=True):
    """Which trace of a call to make."""

    first_pass: FirstPass
    samples: str | None  # a folder for each graph's real inputs and expected results
    training: bool = False  # there is a backward trace too
    backward: bool = False
    attributes_on_host: bool = False  # tensors that are plain attributes stay there, as they do under `.to`
    moved_with_to: bool = False  # see Recipe
    journal: str | None = None  # a file that is to hold the origin of the running op, in case of a crash
    earlier: Export = Export()  # the forward trace, whose steps and graphs a backward one numbers on from
    linking: Linking | None = None  # without it, the trace is whole
    provenance: str = ""  # the model's digest


class LazyExport:
    """One trace: makes a call on placeholders, and splits the graphs that it gives.

    After `run`, `blobs` has the programs' texts, `executed` the code that ran, and `tensors` what was read.
    If the trace was linked, `linked` says how, and `parts` has the dependencies of what it was linked from.

    A front end names this class or a subclass as EXPORTER in its worker's module. A subclass may override
    `rewrites`, and the methods from `warm_up` to `_callable_for`.
    """

    rewrites: ClassVar[Mapping[Any, Callable[..., Any]]] = {}  # see Tracer.rewrites

    def __init__(self, call: LiveCall, sources: Sources, plan: TracePlan, recorder: Recorder) -> None:
        self.blobs: dict[Digest, bytes] = {}
        self.executed: ExecutedCode = {}
        self.linked: Linked | None = None
        self.parts: list[Reads] = []
        self._call = call
        self._sources = sources
        self._recorder = recorder
        self._plan = plan
        self._origins = OriginTable(call.path, sources, plan.earlier.steps)
        self._placeholders = Placeholders(self._make_evaluator())
        self._tracer = self._make_tracer()
        self._tracer.rewrites = self.rewrites
        if plan.journal:
            self._tracer.around_op = partial(self._in_journal, Path(plan.journal))
        self._graphs: list[SplitGraph] = []
        self._made_by: dict[int | None, tuple[int, int]] = {}  # a placeholder's graph and result
        self._notes: list[str] = []
        self._cache_results: tuple[int, ...] = ()  # the last graph's results that are new in the KV cache
        self.tensors = CallTensors(call, self._placeholders, self._tracer, plan.moved_with_to)

    @classmethod
    def warm_up(cls) -> None:
        """Fills the caches that each export would otherwise fill anew. It is called once, in the server."""

    @classmethod
    def kind_for(cls, plan: TracePlan) -> "type[LazyExport]":
        """Returns the class that makes this trace."""
        return cls

    @classmethod
    def load_backend(cls) -> None:
        """Loads what the front end needs besides torch-xla. It is called once, before any replay."""

    @classmethod
    def leased_device(cls, lease: DeviceLease) -> ExportDevice | None:
        """Returns the device that an export holds while it has the target, or None if it needs none."""
        return None

    def _make_evaluator(self) -> Evaluator:
        return TorchXlaEvaluator()

    def _make_tracer(self) -> Tracer:
        return Tracer(self._call.tree, self._call.path, self._origins, self._placeholders)

    def _has_gradients(self) -> bool:
        """Returns whether autograd records this trace."""
        return self._plan.backward

    def _callable_for(self, module: Any) -> Any:
        """Returns the function that calls a module."""
        return module

    def run(self) -> Export:
        """Returns the export. If the model raises, it has the error and the graphs traced until then.

        Raises ToolError if the machine or ttchop is at fault.
        """
        gc.freeze()  # so that collecting the trace's garbage costs no more than the trace
        _XLAC._set_xla_all_numbers_special_scalars(True)  # as Tenstorrent's loader does
        _XLAC._set_allow_execution(False)
        for name in (Xla.STEP_MARKER, Xla.SYNC):  # for torch_xla.sync()
            name.set(lambda *args, **kwargs: None)
        tracer, backward = self._tracer, self._plan.backward
        last: list[LastGraph] = []
        error, users_error, own = None, False, 0
        with _apart_from_the_callers():
            self._initialise_lazy_modules()
            try:
                root = self._to_device()
                own = len(self._placeholders.values)
                last = self._last_graphs(root)
            except (Exception, SystemExit) as raised:
                tracer.fault = tracer.fault or fault_in(raised)
                error, users_error = self._export_error(raised), raised_by_user(raised)
            if tracer.fault:
                raise tracer.fault
            kv_cache = self.tensors.cache(self._written())
            for graph, _ in last:  # no placeholder has these numbers
                graph.numbers = {place: -1 - place for place in self._cache_results}
                kv_cache.update(graph.numbers.values())
            identities = Identities(own, self._written(), kv_cache)
            for graph, expected in [*((cut, []) for cut in tracer.cuts), *last]:
                self._add_graph(graph, expected, identities, kv_cache)
        fallbacks = [Fallback(name, self._origins.store(one), backward) for name, one in tracer.fallbacks]
        untested, breaks = self._untested(failed=error is not None), self._breaks()
        # A tensor on the host becomes a constant of the ops that take it, and an error may quote a value.
        values = tracer.gave_values or self._plan.attributes_on_host or (error and self.tensors.read)
        return Export(
            graphs=tuple(self._graphs),
            steps=tuple(self._origins.stored),
            fallbacks=tuple(dict.fromkeys(fallbacks)),
            untested=untested,
            breaks=breaks,
            error=error,
            vetted=vetted(numbers=not values, errors=not users_error),
            notes=tuple(dict.fromkeys(self._notes + [ASSUMED_NOTE] * tracer.assumed)),
        )

    def _to_device(self) -> Any:
        """Returns the call's (args, kwargs, module) on the device."""
        plan = self._plan
        as_given = plan.moved_with_to and self._call.path == ROOT  # tt-xla takes no gradient of an input
        with collecting_code(self.executed):  # a subclass of Tensor has code of its own for this
            return self.tensors.to_device(self._has_gradients() and not as_given, plan.attributes_on_host)

    def _last_graphs(self, root: Any) -> list[LastGraph]:
        """Traces the call. Returns the graph, if any, that follows the cuts, with its expected results."""
        results, expected = self._trace_backward(root) if self._plan.backward else self._trace_forward(root)
        return [(graph, expected) for graph in self._last_graph(results)]

    def _written(self) -> set[int]:
        """Returns the indexes of the placeholders that the call wrote to."""
        return self.tensors.written()

    def _trace_forward(self, root: Any) -> tuple[list[Any], list[Packed | None]]:
        """Traces the call. Returns all that it returned or changed, and PyTorch's values where known."""
        with torch.set_grad_enabled(self._has_gradients()):
            result = self._trace(partial(self._call_module, *root))
        listed, known = returned_tensors(result), self._plan.first_pass.results
        changed = self.tensors.computed((*listed, *tensors_in((result, root)), *self._tracer.open_results()))
        new = set(map(id, self.tensors.note_cache((result, root))))
        self._cache_results = tuple(place for place, one in enumerate(changed) if id(one) in new)
        places = tensors_by_place(result) if known else {}
        expected = {id(tensor): known[place] for place, tensor in places.items() if place in known}
        return changed, [expected.get(id(one)) for one in changed]

    def _trace_backward(self, root: Any) -> tuple[list[Any], list[Packed | None]]:
        """Traces the call with gradients, and returns them. The forward graphs have a trace of their own."""
        leaves = self.tensors.leaves()

        def gradients() -> list[Any]:
            result = self._call_module(*root)
            outputs = [one for one in returned_tensors(result) if one.requires_grad]
            self._tracer.forget_graphs()
            outputs += kept_losses(outputs)
            if not outputs or not leaves:
                return []
            seeds = [
                self._placeholders.new(one, "input", partial(_seeded, one.shape, one.dtype))
                for one in outputs
            ]
            found = call_for_model(torch.autograd.grad, outputs, leaves, seeds, allow_unused=True)
            return [part for one in found if one is not None for part in parts_of(one)]

        with torch.enable_grad():
            return self._trace(gradients), []

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any], module: Any) -> Any:
        if self._has_gradients():  # the module may write to its inputs, which autograd forbids for a leaf
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, cache(_writable), (args, kwargs))
        return call_for_model(self._callable_for(module), *args, **kwargs)

    def _trace(self, work: Callable[[], Any]) -> Any:
        """Runs `work` under the tracer, casting on the XLA device as the callers cast on the CPU."""
        dtype = autocast_dtype()
        autocast = torch.autocast("xla", dtype) if dtype else nullcontext()

        @contextmanager
        def traced_thread() -> Iterator[None]:
            with self._tracer.modes(), collecting_code(self.executed):
                yield

        with autocast, self._tracer.tracing(), in_new_threads(traced_thread), collecting_code(self.executed):
            return as_outermost(work)

    def _initialise_lazy_modules(self) -> None:
        """Makes the call on the CPU if that is needed to give a lazy module's weights their shapes."""
        call = self._call
        if any(map(nn.parameter.is_lazy, call.tensors)):
            with torch.no_grad(), collecting_code(self.executed):
                call.module(*call.args, **call.kwargs)

    def _last_graph(self, results: list[Any]) -> list[TracedGraph]:
        """Returns the graph, if any, of the results and of all else that the model computed and keeps."""
        calls = self._tracer.account
        with calls.adding_graph(results):
            kept = calls.kept([one for one in calls.unused() if self._is_own(self._origins.numbered(one))])
            calls.add_graph(kept)
            return [TracedGraph.of([*results, *kept], self._placeholders)] if results or kept else []

    def _is_own(self, call: TraceOrigin) -> bool:
        """Returns whether this trace answers for a call. A backward trace makes the forward calls again."""
        return call.backward or not self._plan.backward

    def _missed(self, failed: bool) -> list[tuple[TraceOrigin, str]]:
        """Returns the calls of the trace that computed and are in no graph, each with the reason."""
        found = [
            (origin, account.EXPORT_FAILED if failed and reason == DEAD_CODE else reason)
            for origin, reason in self._tracer.account.missed(self._origins.numbered)
            if self._is_own(origin)
        ]
        return found + [(origin, DEAD_CODE) for origin in self._tracer.dead_calls() if self._is_own(origin)]

    def _untested(self, failed: bool) -> tuple[UntestedCall, ...]:
        """Returns the calls of the trace and of the first pass that computed and are in no graph."""
        calls, origins = self._tracer.account, self._origins
        tested = {step for graph in self._graphs for op in graph.ops for step in op.steps}
        found = []
        order = {path: number for number, path in enumerate(self._call.tree.modules)}

        def place(missed: tuple[TraceOrigin, str]) -> tuple[int, str, int, str]:
            """Orders the calls as the source does, and so in the same way however they were traced."""
            site = origins.record(missed[0]).site
            file, _, line = (self._sources.locate(site) if site else ":0").rpartition(":")
            return order.get(missed[0].path, 0), file, int(line), missed[0].torch_op

        for origin, reason in sorted(self._missed(failed), key=place):
            if (step := origins.store(origin)) not in tested:  # else the same call is made again
                found.append(UntestedCall(origin.torch_op, step, reason))
        calls.settle(self._sources)
        reason = account.EXPORT_FAILED if failed else account.NOT_TRACED
        for one in () if self._plan.backward else self._plan.first_pass.calls:
            path = absolute_path(one.origin.module, self._call.path)
            if not calls.covers(self._call.tree.paths_of(path), one.origin.site, one.span, failed):
                found.append(UntestedCall(one.torch_op, origins.store_record(one.origin), reason))
        return tuple(dict.fromkeys(found))

    def _breaks(self) -> tuple[ExportBreak, ...]:
        """Returns the graph breaks, with the first reason for each line of each module."""
        places: dict[object, ExportBreak] = {}
        for reason, origin in self._tracer.breaks:
            place = origin.path, isinstance(origin.position, tuple) and file_and_line(origin.position)
            if place not in places:
                places[place] = ExportBreak(self._origins.store(origin), reason)
        return tuple(places.values())

    @contextmanager
    def _in_journal(self, journal: Path, origin: TraceOrigin) -> Iterator[None]:
        """Keeps an op's origin in a file while the op runs."""
        journal.write_bytes(pack(self._origins.record(origin)))
        try:
            yield
        finally:
            journal.write_bytes(b"")

    def _export_error(self, error: BaseException) -> ExportError:
        trace = self._tracer.describe(error)
        message = " ".join(trace.partition("\nException raised from")[0].split())[:_LONGEST_MESSAGE]
        index = self._origins.store(self._tracer.origin_of_error(error))
        return ExportError(message, trace, index, backward=self._plan.backward)

    def _add_graph(
        self, traced: TracedGraph, expected: list[Packed | None], identities: Identities, kv_cache: set[int]
    ) -> None:
        """Splits a graph, less the results that it only hands on, and writes its sample if one is wanted.

        `expected` has PyTorch's value for each result, where that is known. `kv_cache` has the numbers of the
        KV cache's tensors.
        """
        whole = traced.graph
        written = self._written()
        for argument in whole.arguments:
            if argument.role == "constant" and argument.placeholder in written:
                argument.role = "input"  # the compiler must not evaluate it ahead of time
        computed = [value for value in dict.fromkeys(whole.results) if value.producer]
        splitter = Splitter(Graph(whole.arguments, whole.ops, computed), self.blobs)
        if not splitter.tested_ops():
            return
        origins, backward = self._origins, self._plan.backward
        # A backward graph computes the activations again, and those ops are tested with the forward graph.
        ops = [op for op in splitter.tested_ops() if origins.origin_of(op).backward or not backward]
        graph = splitter.split(lambda op: origins.store(origins.origin_of(op)), backward, ops)
        index, arguments = len(self._plan.earlier.graphs) + len(self._graphs), splitter.graph.arguments
        if self._plan.samples:
            inputs = [traced.argument(value) for value in arguments]
            # Random numbers that an earlier graph drew are not those that PyTorch drew.
            comparable = graph.program.random or not self._tracer.random
            known = zip(whole.results, expected if comparable else (), strict=False)
            by_value = {value: one for value, one in known if one is not None}
            if all(tensor is not None for tensor in inputs):
                results = [by_value.get(value) for value in computed]
                write_sample(Path(self._plan.samples, str(index)), list(map(packed, inputs)), results)
        numbers, stable = identities.of(arguments), identities.stable
        made = {
            whole.results[place]: number for place, number in traced.numbers.items() if number in kv_cache
        }
        self._graphs.append(
            msgspec.structs.replace(
                graph,
                tensors=tuple(None if one is None else stable(one) for one in numbers),
                holders=tuple(None if one is None else self.tensors.holders.get(one) for one in numbers),
                places=tuple(self.tensors.places.get(one.placeholder) for one in arguments),
                handed_on=tuple(
                    (place, *self._made_by[one.placeholder])
                    for place, one in enumerate(arguments)
                    if one.placeholder in self._made_by
                ),
                cache=tuple(stable(one) for one in numbers if one is not None and one in kv_cache),
                cache_results=tuple(
                    (place, stable(made[one])) for place, one in enumerate(computed) if one in made
                ),
            )
        )
        for place, number in traced.numbers.items():
            if whole.results[place] in computed:
                self._made_by[number] = index, computed.index(whole.results[place])


EXPORTER = LazyExport


@contextmanager
def _apart_from_the_callers() -> Iterator[None]:
    """Leaves the dispatch modes and transforms under which the replay came to the call, for good."""
    for mode in reversed(_get_current_dispatch_mode_stack()):
        mode.__exit__(None, None, None)
    with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.no_grad():
        yield


def _writable(tensor: Any) -> Any:
    """Returns a tensor, or if it gets a gradient, a copy that is no leaf."""
    return made_like(tensor, call_for_model(tensor.clone)) if tensor.requires_grad else tensor


def _seeded(shape: Any, dtype: Any) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
