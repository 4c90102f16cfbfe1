"""Trace a module on the lazy XLA device without ever letting it execute.

Left alone, torch-xla runs the graph so far at a host fallback or an `.item()`, and that graph is lost.
Here the attempt raises. We keep the graph, and stand in for what the host would have done.
"""

import bisect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_xla import _XLAC

from ttchop.frontends.worker.capture.modes import OpMode
from ttchop.frontends.worker.capture.source import calling_place, raising_place
from ttchop.frontends.worker.capture.tree import ModuleTree
from ttchop.frontends.worker.trace.origins import Note, Steps, aten_call
from ttchop.frontends.worker.trace.placeholders import Placeholders, Traced

_REFUSED = "Unexpected execution"
_SCALAR_READ = "aten::_local_scalar_dense"
_CPU = torch.device("cpu")
_TO_TEXT = (torch.Tensor.__repr__, torch.Tensor.__format__)
_TO_NUMPY = (torch.Tensor.numpy, torch.Tensor.__array__)


class Tracer:
    def __init__(self, tree: ModuleTree, base: str, steps: Steps, slots: Placeholders) -> None:
        self.cuts: list[Traced] = []
        self.fallbacks: list[tuple[str, Note]] = []
        self.scalar_reads = 0
        self.other_reads = 0
        self.assumed = False  # it read a value that a model without weights does not have
        self.random = False
        self.stand_ins: dict[int, Any] = {}  # by id: for tensors that a snapshot cannot replace
        self.host_tensors: dict[int, Any] = {}  # by a slot's id: a plain attribute, which `.to` leaves behind
        self._tree = tree
        self._base = base
        self._steps = steps
        self._slots = slots
        self._blamed: tuple[BaseException, Note] | None = None
        self._forward_notes: list[tuple[int, Note]] = []  # by autograd's sequence number
        self._boundary: CodeType
        self._top = sys._getframe(1)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._tree.watching(self._around, self._base) as self._boundary, _Calls(self), Ops(self):
            yield

    def blame(self, error: BaseException) -> Note:
        return self._blamed[1] if self._blamed and self._blamed[0] is error else self._steps.notes[0]

    def _around(self, path: str, module: Any, args: object, kwargs: object, call: Callable[[], Any]) -> Any:
        self._note_forward(Note(path, None))  # a custom autograd function makes its node unseen
        try:
            return call()
        except Exception as error:
            note = self._here(sys._getframe())
            self._note_error(error, note._replace(place=raising_place(error) or note.place))
            raise
        finally:
            self._note_forward(Note(self._tree.running[-2:][0], None))

    def _note_forward(self, note: Note) -> None:
        if torch.is_grad_enabled() and not torch._C._current_autograd_node():
            self._forward_notes.append((torch._C._autograd._get_sequence_nr(), note))

    def _note_error(self, error: BaseException, note: Note) -> None:
        if not self._blamed or self._blamed[0] is not error:  # the innermost witness knows most
            self._blamed = error, note

    def _here(self, frame: FrameType | None) -> Note:
        place = calling_place(frame, self._boundary, self._top)
        if node := torch._C._current_autograd_node():
            index = bisect.bisect_right(self._forward_notes, node._sequence_nr(), key=lambda pair: pair[0])
            forward = self._forward_notes[index - 1][1] if index else self._steps.notes[0]
            return Note(forward.path, place or forward.place, backward=True)
        path = self._tree.running[-1] if self._tree.running else self._base
        return Note(path, place)

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _TO_NUMPY and id(args[0]) in self.host_tensors:
            self.other_reads += 1
            return func(self.host_tensors[id(args[0])], *args[1:], **kwargs)
        if self.stand_ins:
            swap = lambda tensor: self.stand_ins.get(id(tensor), tensor)  # noqa: E731
            args, kwargs = tree_map_only(torch.Tensor, swap, (args, kwargs))
        note = self._here(sys._getframe())
        self._note_forward(note)
        with self._scope(note):
            if func in _TO_TEXT and _on_device(args[0]):  # printing turns dispatch modes off
                args = (args[0].cpu(), *args[1:])
            result = func(*args, **kwargs)
        # As from `x.new_zeros(2, device="cpu")`. `_as_without_a_mode` counts on host tensors being plain.
        if "device" in kwargs and getattr(result, "is_cpu", False) and torch._is_functional_tensor(result):
            return torch._from_functional_tensor(result)
        return result

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            note = self._here(sys._getframe())._replace(aten=aten_call(func, args, kwargs))
            self.random |= torch.Tag.nondeterministic_seeded in func.tags
            with self._scope(note), _as_without_a_mode(args, kwargs):
                if _copies_to_host(func, args, kwargs):  # a refused copy would leave its source unusable
                    return self._on_host(func, args, kwargs, False)
                try:
                    result = func(*args, **kwargs)
                except RuntimeError as error:
                    if _REFUSED not in str(error):
                        raise
                else:
                    self._note_fallbacks(note)
                    return result
                return self._on_host(func, args, kwargs, self._note_fallbacks(note))

    @contextmanager
    def _scope(self, note: Note) -> Iterator[None]:
        scope = _XLAC.profiler.scope_pusher(self._steps.add(note))
        try:
            yield
        except Exception as error:
            self._note_error(error, note)
            raise
        finally:
            del scope

    def _note_fallbacks(self, note: Note) -> bool:
        counted = _XLAC._get_executed_fallback_ops()
        if counted:
            _XLAC._clear_xla_counters()
        names = sorted(name for name in counted if name != _SCALAR_READ)
        self.fallbacks += [(name, note) for name in names]
        return bool(names)

    def cut(self, tensors: list[Any]) -> Traced:
        """Keep the graph that computes these. As after a real execution, later graphs start from them."""
        cut = Traced(tensors, self._slots)
        self.cuts.append(cut)
        for index, tensor in enumerate(tensors):
            if cut.graph.results[index].producer:
                slot = self._slots.new(tensor, "input", partial(cut.result, index))
                _XLAC._replace_xla_tensor(tensor, slot)
        return cut

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fallback: bool) -> Any:
        """Cut the graph at this op's operands, and give what the host would have given."""
        operands = list({id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if _on_device(leaf)}.values())
        cut = self.cut(operands)
        places = {id(tensor): index for index, tensor in enumerate(operands)}

        def moved(convert: Callable[[Any], Any], device: str) -> Any:
            def move(leaf: Any) -> Any:
                if isinstance(leaf, torch.device):
                    return torch.device(device)
                return convert(leaf) if leaf.is_xla else leaf

            new_args, new_kwargs = tree_map_only((torch.Tensor, torch.device), move, (args, kwargs))
            return func(*new_args, **new_kwargs)

        @cache
        def computed(assume: bool) -> Any:
            if not assume and any(cut.result(index) is None for index in places.values()):
                return None
            return moved(lambda tensor: self._or_ones(cut.result(places[id(tensor)]), tensor), "cpu")

        to_device = fallback or kwargs.get("device") not in (None, _CPU)
        to_device |= "device" not in kwargs and not func._schema.is_mutable
        if to_device:
            try:
                shapes = moved(
                    lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), "meta"
                )
            except (RuntimeError, NotImplementedError):
                pass  # the shape follows from the values, or the result is a number
            else:
                return self._as_slots(shapes, partial(computed, False))
        if func._schema.name == _SCALAR_READ:
            self.scalar_reads += 1
        else:
            self.other_reads += 1
        result = computed(True)
        return self._as_slots(result, lambda: result) if to_device else result

    def _or_ones(self, value: Any, like: Any) -> Any:
        self.assumed |= value is None
        return torch.ones(like.shape, dtype=like.dtype) if value is None else value

    def _as_slots(self, like: Any, compute: Callable[[], Any]) -> Any:
        def value(index: int) -> Any:
            return None if compute() is None else tree_leaves(compute())[index]

        places = {id(leaf): index for index, leaf in enumerate(tree_leaves(like))}
        return tree_map_only(
            torch.Tensor, lambda leaf: self._slots.new(leaf, "input", partial(value, places[id(leaf)])), like
        )


def _as_without_a_mode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch-xla wraps a tensor that is new on the device for functionalization, which is off in a dispatch
    mode. Views of an unwrapped tensor are lowered in another way, and some of them wrongly."""
    if getattr(kwargs.get("device"), "type", None) != "xla" or any(map(_on_device, args)):
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


def _copies_to_host(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.copy_.default:
        return _on_device(args[1]) and not _on_device(args[0])
    return func is torch.ops.aten._to_copy.default and _on_device(args[0]) and kwargs.get("device") == _CPU


def _on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Sees every call of torch's functions, also those that torch-xla takes before they are ATen ops."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._tracer.on_call(func, args, kwargs or {})


class Ops(OpMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tracer.on_op(func, args, kwargs)
