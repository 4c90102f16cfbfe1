"""Exports one recorded module call with torch-xla.

An export rewrites the model in place, so it runs in a forked process.
"""

import re
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch_xla
from torch import nn
from torch_xla import _XLAC

from ttchop.frontends.messages import DeviceLease
from ttchop.frontends.worker.capture.forward import ForwardCapture, eager
from ttchop.frontends.worker.capture.key_text import dtype_name, returned_tensors, tensor_bytes
from ttchop.frontends.worker.capture.snapshot import TensorSnapshot, tensors_in
from ttchop.frontends.worker.capture.tree import ExecutedCode, collecting_code
from ttchop.frontends.worker.capture.weightless import ASSUMED_NOTE
from ttchop.frontends.worker.serving import ExportDevice
from ttchop.frontends.worker.trace.origins import OriginTable
from ttchop.frontends.worker.trace.placeholders import Placeholders, TracedGraph, fits_xla
from ttchop.frontends.worker.trace.tracer import Tracer
from ttchop.ir.worker.graph import Graph
from ttchop.ir.worker.input_values import Packed, Sample
from ttchop.ir.worker.split import Splitter
from ttchop.records.export import Export, ExportError, Fallback, SplitGraph
from ttchop_cache.digests import Digest

_LONGEST_MESSAGE = 1000
_MIXED_DEVICES = re.compile("XLA tensor|two different devices")  # from torch-xla, and from dynamo

# Importing torch-xla puts a GRU of its own into torch, and that one cannot run on the CPU.
nn.GRU = getattr(nn.GRU, "_orig", nn.GRU)


class _ModelError(Exception):
    """The model raised while it was traced. Any other exception is a fault of ttchop's."""

    def __init__(self, error: ExportError) -> None:
        self.error = error


class LazyExport:
    """One export: makes a recorded call again on placeholders, and splits the graphs that it gives.

    If `samples` names a folder, each graph's real inputs and expected results are written there. After `run`,
    `blobs` has the programs' texts and `executed` the code that ran.

    A front end names this class or a subclass as EXPORTER in its worker's module. A subclass may override
    `load_backend`, `leased_device`, `_make_placeholders`, `_make_tracer` and `_callable_for`.
    """

    def __init__(self, forward_capture: ForwardCapture, call: int, samples: Path | None) -> None:
        self.blobs: dict[Digest, bytes] = {}
        self.executed: ExecutedCode = {}
        self._forward_capture = forward_capture
        self._recording = forward_capture.recording(call)
        self._samples = samples
        self._origins = OriginTable(self._recording.path, forward_capture.sources)
        self._placeholders = self._make_placeholders()
        self.tracer = self._make_tracer()
        self._graphs: list[SplitGraph] = []
        self._fallbacks: list[Fallback] = []
        self._call_placeholders: dict[int, tuple[Any, int]] = {}  # by id, each with its first version
        self._attributes_on_host = False

    @classmethod
    def load_backend(cls) -> None:
        """Loads what the front end needs besides torch-xla. It is called once, after the capture."""

    @classmethod
    def leased_device(cls, lease: DeviceLease) -> ExportDevice | None:
        """Returns the device that an export holds while it has the target, or None if it needs none."""
        return None

    def _make_placeholders(self) -> Placeholders:
        return Placeholders()

    def _make_tracer(self) -> Tracer:
        return Tracer(self._forward_capture.tree, self._recording.path, self._origins, self._placeholders)

    def run(self, backward: bool) -> Export:
        """Returns the export. If the model raises, it has the error and the graphs traced until then."""
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        _XLAC._set_xla_all_numbers_special_scalars(True)  # as Tenstorrent's loader does
        _XLAC._set_allow_execution(False)
        _XLAC._xla_step_marker = _XLAC._xla_sync_multi = lambda *args, **kwargs: None  # for torch_xla.sync()
        error = None
        try:
            self._export_forward_with_retry()
            if backward:
                self._export_backward()
        except _ModelError as failure:
            error = failure.error
        return Export(
            graphs=tuple(self._graphs),
            steps=tuple(self._origins.stored),
            fallbacks=tuple(dict.fromkeys(self._fallbacks)),
            error=error,
            notes=(ASSUMED_NOTE,) if self.tracer.assumed else (),
        )

    def _callable_for(self, module: Any) -> Any:
        """Returns the function that calls a module."""
        return module._call_impl

    def _export_forward_with_retry(self) -> None:
        """Exports the forward graphs, and retries with plain attributes on the host if devices were mixed.

        A tensor that is a plain attribute first goes to the device, as many models move it there themselves.
        If the model mixes it with tensors on the host, it is meant to stay there, as it does under `.to`.
        """
        try:
            self._export_forward()
        except _ModelError as failure:
            if not self.tracer.host_tensors or not _MIXED_DEVICES.search(failure.error.message):
                raise
            self._attributes_on_host = True
            self._graphs.clear()
            self._fallbacks.clear()
            self.tracer.other_reads += 1  # we cannot see their values being read
            self._export_forward()

    def _export_forward(self) -> None:
        """Traces the call, and adds the graph of all that it returned or changed."""
        args, kwargs, module = root = self._restore(gradients=False)
        with torch.no_grad():
            result = self._trace(lambda: self._callable_for(module)(*args, **kwargs), backward=False)
        listed = returned_tensors(result)
        wanted = [*listed, *tensors_in((result, root))]
        changed = [one for one in {id(one): one for one in wanted}.values() if self._was_computed(one)]
        if changed:
            after = self._recording.after
            known = [after.tensors[id(one)].value for one in after.root] if after else []
            expected = dict(zip(map(id, listed), known, strict=True)) if len(known) == len(listed) else {}
            graph = self._graph_of(changed, backward=False)
            self._add_graph(graph, backward=False, expected=[expected.get(id(one)) for one in changed])

    def _export_backward(self) -> None:
        """Traces the call again with gradients, and adds the graph that computes them.

        This is a second trace so that the forward graphs stay those of inference.
        """
        args, kwargs, module = self._restore(gradients=True)
        leaves = [
            placeholder for placeholder, _ in self._call_placeholders.values() if placeholder.requires_grad
        ]

        def gradients() -> list[Any]:
            # The module may write to its inputs, which autograd forbids for a leaf.
            inputs = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda one: one.clone() if one.requires_grad else one, (args, kwargs)
            )
            outputs = [
                one
                for one in returned_tensors(self._callable_for(module)(*inputs[0], **inputs[1]))
                if one.requires_grad
            ]
            self.tracer.cuts.clear()
            self.tracer.fallbacks.clear()
            if not outputs or not leaves:
                return []
            seeds = [
                self._placeholders.new(one, "input", partial(_seeded, one.shape, one.dtype))
                for one in outputs
            ]
            found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
            return [one for one in found if one is not None]

        with torch.enable_grad():
            found = self._trace(gradients, backward=True)
        if found:
            self._add_graph(self._graph_of(found, backward=True), backward=True, expected=[])

    def _graph_of(self, tensors: list[Any], backward: bool) -> TracedGraph:
        try:
            return TracedGraph(tensors, self._placeholders)
        except RuntimeError as error:
            raise self._model_error(error, backward) from None

    def _restore(self, gradients: bool) -> Any:
        """Returns (args, kwargs, module) as they were before the call, with placeholders for tensors."""
        self._call_placeholders.clear()
        self.tracer.host_tensors.clear()
        arguments = {
            id(one) for one in tensors_in(self._recording.before.restore(lambda saved: saved.tensor)[:2])
        }

        def placeholder(saved: TensorSnapshot) -> Any:
            tensor = saved.tensor
            if not fits_xla(tensor):
                return tensor  # torch-xla says so if it is used
            known_role = self._forward_capture.roles.get(id(tensor))
            role = known_role or ("input" if id(tensor) in arguments else "constant")
            attribute = role == "constant" and not known_role and saved.value.is_cpu
            if attribute and self._attributes_on_host:
                return saved.value
            made = self._placeholders.new(
                saved.value, role, partial(self._forward_capture.host_copies.value, saved.value)
            )
            trained = gradients and tensor.is_floating_point() and role != "constant"
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, requires_grad=trained and tensor.requires_grad)
            else:
                made.requires_grad_(trained)
                vars(made).update(vars(tensor))
            if attribute:
                self.tracer.host_tensors[id(made)] = saved.value
            self._call_placeholders[id(made)] = made, made._version
            return made

        outside = self._recording.outside.tensors
        arguments |= set(outside)
        self.tracer.replacements = {key: placeholder(saved) for key, saved in outside.items()}
        return self._recording.before.restore(placeholder, torch_xla.device())

    def _was_computed(self, tensor: Any) -> bool:
        """Returns whether a tensor is on the device and is not an unchanged placeholder of the call."""
        return bool(
            tensor.is_xla and self._call_placeholders.get(id(tensor), (None, -1))[1] != tensor._version
        )

    def _trace(self, work: Any, backward: bool) -> Any:
        """Runs `work` under the tracer. Its cuts and fallbacks are added even if it raises."""
        try:
            with eager(), self._recording.autocast(), self.tracer.tracing(), collecting_code(self.executed):
                return work()
        except (Exception, SystemExit) as error:
            if isinstance(error, MemoryError):
                raise
            raise self._model_error(error, backward) from None
        finally:
            for cut in self.tracer.cuts:
                self._add_graph(cut, backward, expected=[])
            self._fallbacks += [
                Fallback(name, self._origins.store(origin), backward)
                for name, origin in self.tracer.fallbacks
            ]
            self.tracer.cuts.clear()
            self.tracer.fallbacks.clear()

    def _model_error(self, error: BaseException, backward: bool) -> _ModelError:
        # No stack: its paths and lines would go stale, and the origin says where it was.
        trace = "".join(traceback.format_exception_only(error)).strip()
        message = " ".join(trace.partition("\nException raised from")[0].split())[:_LONGEST_MESSAGE]
        index = self._origins.store(self.tracer.origin_of_error(error))
        return _ModelError(ExportError(message, trace, index, backward=backward))

    def _add_graph(self, traced: TracedGraph, backward: bool, expected: list[Any]) -> None:
        """Splits a graph, less the results that it only hands on, and writes its sample if one is wanted.

        `expected` has PyTorch's value for each result, where that is known.
        """
        whole = traced.graph
        computed = [value for value in dict.fromkeys(whole.results) if value.producer]
        splitter = Splitter(Graph(whole.arguments, whole.ops, computed), self.blobs)
        if not splitter.tested_ops():
            return
        origins = self._origins
        # A backward graph computes the activations again, and those ops are tested with the forward graph.
        ops = [op for op in splitter.tested_ops() if origins.origin_of(op).backward or not backward]
        graph = splitter.split(lambda op: origins.store(origins.origin_of(op)), backward, ops)
        if self._samples:
            inputs = [traced.argument(value) for value in splitter.graph.arguments]
            # Random numbers that an earlier graph drew are not those that PyTorch drew.
            comparable = graph.program.random or not self.tracer.random
            by_value = dict(zip(whole.results, expected, strict=False)) if comparable else {}
            if all(tensor is not None for tensor in inputs):
                wanted = [by_value.get(value) for value in computed]
                sample = Sample(
                    list(map(packed, inputs)), [None if one is None else packed(one) for one in wanted]
                )
                (self._samples / str(len(self._graphs))).write_bytes(msgspec.msgpack.encode(sample))
        self._graphs.append(graph)


EXPORTER = LazyExport


def _seeded(shape: Any, dtype: Any) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def packed(tensor: Any) -> Packed:
    return Packed(dtype_name(tensor), tuple(tensor.shape), tensor_bytes(tensor))
