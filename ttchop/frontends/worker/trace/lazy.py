"""Export one recorded call with torch-xla. It rewrites the model in place, so it runs in a forked process."""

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
from ttchop.frontends.worker.capture.snapshot import Held, tensors_in
from ttchop.frontends.worker.capture.tree import Ran, noting_code
from ttchop.frontends.worker.capture.weightless import ASSUMED_NOTE
from ttchop.frontends.worker.serving import ExportDevice
from ttchop.frontends.worker.trace.origins import Steps
from ttchop.frontends.worker.trace.placeholders import Placeholders, Traced, fits_xla
from ttchop.frontends.worker.trace.tracer import Tracer
from ttchop.ir.worker.graph import Graph
from ttchop.ir.worker.input_values import Packed, Sample
from ttchop.ir.worker.split import Splitter
from ttchop.records.export import Export, ExportError, Fallback, SplitGraph

_LONGEST_MESSAGE = 1000
_MIXED_DEVICES = re.compile("XLA tensor|two different devices")  # from torch-xla, and from dynamo

# Importing torch-xla puts a GRU of its own into torch, and that one cannot run on the CPU.
nn.GRU = getattr(nn.GRU, "_orig", nn.GRU)


class _ModelError(Exception):
    """The model raised while it was traced. Any other exception is a fault of ours."""

    def __init__(self, error: ExportError) -> None:
        self.error = error


class LazyExport:
    def __init__(self, captured: ForwardCapture, call: int, samples: Path | None) -> None:
        self.blobs: dict[str, bytes] = {}
        self.ran: Ran = {}
        self._captured = captured
        self._recording = captured.recording(call)
        self._samples = samples
        self._steps = Steps(self._recording.path, captured.sources)
        self._slots = self._make_placeholders()
        self.tracer = self._make_tracer()
        self._graphs: list[SplitGraph] = []
        self._fallbacks: list[Fallback] = []
        self._given: dict[int, tuple[Any, int]] = {}  # each slot of the call, with its version
        self._attributes_stay = False

    @classmethod
    def load_backend(cls) -> None:
        """Loads what the front end needs besides torch-xla. It is called once, after the CPU pass."""

    @classmethod
    def leased_device(cls, lease: DeviceLease) -> ExportDevice | None:
        """Returns the device that an export holds while it has the target, or None if it needs none."""
        return None

    def _make_placeholders(self) -> Placeholders:
        return Placeholders()

    def _make_tracer(self) -> Tracer:
        return Tracer(self._captured.tree, self._recording.path, self._steps, self._slots)

    def run(self, backward: bool) -> Export:
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        _XLAC._set_xla_all_numbers_special_scalars(True)  # as Tenstorrent's loader does
        _XLAC._set_allow_execution(False)
        _XLAC._xla_step_marker = _XLAC._xla_sync_multi = lambda *args, **kwargs: None  # for torch_xla.sync()
        error = None
        try:
            self._forward_either_way()
            if backward:
                self._backward()
        except _ModelError as failure:
            error = failure.error
        return Export(
            graphs=tuple(self._graphs),
            steps=tuple(self._steps.kept),
            fallbacks=tuple(dict.fromkeys(self._fallbacks)),
            error=error,
            notes=(ASSUMED_NOTE,) if self.tracer.assumed else (),
        )

    def _caller(self, module: Any) -> Any:
        return module._call_impl

    def _forward_either_way(self) -> None:
        """A tensor that is a plain attribute goes to the device, as many models see to that themselves. One
        that the model mixes with the host's tensors is meant to stay there, as it does under `.to`."""
        try:
            self._forward()
        except _ModelError as failure:
            if not self.tracer.host_tensors or not _MIXED_DEVICES.search(failure.error.message):
                raise
            self._attributes_stay = True
            self._graphs.clear()
            self._fallbacks.clear()
            self.tracer.other_reads += 1  # we cannot see their values being read
            self._forward()

    def _forward(self) -> None:
        args, kwargs, module = root = self._restore(gradients=False)
        with torch.no_grad():
            result = self._trace(lambda: self._caller(module)(*args, **kwargs), backward=False)
        listed = returned_tensors(result)
        wanted = [*listed, *tensors_in((result, root))]
        changed = [one for one in {id(one): one for one in wanted}.values() if self._is_new(one)]
        if changed:
            after = self._recording.after
            known = [after.tensors[id(one)].value for one in after.root] if after else []
            expected = dict(zip(map(id, listed), known, strict=True)) if len(known) == len(listed) else {}
            self._add(self._graph_of(changed, False), False, [expected.get(id(one)) for one in changed])

    def _backward(self) -> None:
        """The forward pass again, now with gradients, so that its own graphs stay those of inference."""
        args, kwargs, module = self._restore(gradients=True)
        leaves = [slot for slot, _ in self._given.values() if slot.requires_grad]

        def gradients() -> list[Any]:
            own = lambda tensor: tensor.clone() if tensor.requires_grad else tensor  # noqa: E731
            inputs = torch.utils._pytree.tree_map_only(
                torch.Tensor, own, (args, kwargs)
            )  # it may write to them
            outputs = [
                one
                for one in returned_tensors(self._caller(module)(*inputs[0], **inputs[1]))
                if one.requires_grad
            ]
            self.tracer.cuts.clear()
            self.tracer.fallbacks.clear()
            if not outputs or not leaves:
                return []
            seeds = [self._slots.new(one, "input", partial(_seeded, one.shape, one.dtype)) for one in outputs]
            found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
            return [one for one in found if one is not None]

        with torch.enable_grad():
            found = self._trace(gradients, backward=True)
        if found:
            self._add(self._graph_of(found, True), True, [])

    def _graph_of(self, tensors: list[Any], backward: bool) -> Traced:
        try:
            return Traced(tensors, self._slots)
        except RuntimeError as error:
            raise self._failure(error, backward) from None

    def _restore(self, gradients: bool) -> Any:
        self._given.clear()
        self.tracer.host_tensors.clear()
        arguments = {
            id(one) for one in tensors_in(self._recording.before.restore(lambda held: held.tensor)[:2])
        }

        def slot(held: Held) -> Any:
            tensor = held.tensor
            if not fits_xla(tensor):
                return tensor  # torch-xla says so if it is used
            known_role = self._captured.roles.get(id(tensor))
            role = known_role or ("input" if id(tensor) in arguments else "constant")
            attribute = role == "constant" and not known_role and held.value.is_cpu
            if attribute and self._attributes_stay:
                return held.value
            made = self._slots.new(held.value, role, partial(self._captured.shadows.value, held.value))
            trained = gradients and tensor.is_floating_point() and role != "constant"
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, requires_grad=trained and tensor.requires_grad)
            else:
                made.requires_grad_(trained)
                vars(made).update(vars(tensor))
            if attribute:
                self.tracer.host_tensors[id(made)] = held.value
            self._given[id(made)] = made, made._version
            return made

        outside = self._recording.outside.tensors
        arguments |= set(outside)
        self.tracer.stand_ins = {key: slot(held) for key, held in outside.items()}
        return self._recording.before.restore(slot, torch_xla.device())

    def _is_new(self, tensor: Any) -> bool:
        return bool(tensor.is_xla and self._given.get(id(tensor), (None, -1))[1] != tensor._version)

    def _trace(self, work: Any, backward: bool) -> Any:
        try:
            with eager(), self._recording.autocast(), self.tracer.tracing(), noting_code(self.ran):
                return work()
        except (Exception, SystemExit) as error:
            if isinstance(error, MemoryError):
                raise
            raise self._failure(error, backward) from None
        finally:
            for cut in self.tracer.cuts:
                self._add(cut, backward, [])
            self._fallbacks += [
                Fallback(name, self._steps.keep(note), backward) for name, note in self.tracer.fallbacks
            ]
            self.tracer.cuts.clear()
            self.tracer.fallbacks.clear()

    def _failure(self, error: BaseException, backward: bool) -> _ModelError:
        # No stack: its paths and lines would go stale, and the step says where it was.
        trace = "".join(traceback.format_exception_only(error)).strip()
        message = " ".join(trace.partition("\nException raised from")[0].split())[:_LONGEST_MESSAGE]
        step = self._steps.keep(self.tracer.blame(error))
        return _ModelError(ExportError(message, trace, step, backward=backward))

    def _add(self, traced: Traced, backward: bool, expected: list[Any]) -> None:
        """Split a graph, less the results that it only hands on."""
        whole = traced.graph
        computed = [value for value in dict.fromkeys(whole.results) if value.producer]
        splitter = Splitter(Graph(whole.arguments, whole.ops, computed), self.blobs)
        if not splitter.tested_ops():
            return
        steps = self._steps
        # A backward graph computes the activations again, and those ops are tested with the forward graph.
        ops = [op for op in splitter.tested_ops() if steps.note_of(op).backward or not backward]
        graph = splitter.split(lambda op: steps.keep(steps.note_of(op)), backward, ops)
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
