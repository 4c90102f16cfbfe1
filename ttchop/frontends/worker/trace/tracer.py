"""Traces a module on the lazy XLA device without ever letting it execute.

Left alone, torch-xla runs the graph so far at a host fallback or an `.item()`, and that graph is lost. Here
the attempt raises. We keep the graph, and stand in for what the host would have done. Such a graph break is
called a cut.
"""

import bisect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from torch_xla import _XLAC

from ttchop.errors import ToolError
from ttchop.frontends.worker.blame import call_for_model, causes_of, fault_in
from ttchop.frontends.worker.code.source import calling_position, innermost_position, raising_position
from ttchop.frontends.worker.code.tree import ModuleTree
from ttchop.frontends.worker.tensors.modes import OpMode, computes
from ttchop.frontends.worker.trace.account import CallAccount
from ttchop.frontends.worker.trace.origins import OriginTable, TraceOrigin, aten_call, function_call
from ttchop.frontends.worker.trace.placeholders import LazyValue, Placeholders, TracedGraph
from ttchop.records.module_paths import ModulePath

_REFUSED = "Unexpected execution"
_SCALAR_READ = "aten::_local_scalar_dense"
_CPU = torch.device("cpu")
_TO_TEXT = (torch.Tensor.__repr__, torch.Tensor.__format__)
_TO_NUMPY = (torch.Tensor.numpy, torch.Tensor.__array__)
# At a cut torch-xla keeps only what the host needs, so in a loop each graph would repeat all before it. After
# this many cuts, a graph hands on all that it computed and the model still holds.
PLAIN_CUTS = 8


class Tracer:
    """Tags each op with its origin, and cuts the graph wherever the model needs the host.

    `base` is the path of the module that is traced.
    """

    sees_each_call = True  # of a torch function, so that `replacements` can take effect

    def __init__(
        self, tree: ModuleTree, base: ModulePath, origins: OriginTable, placeholders: Placeholders
    ) -> None:
        self.cuts: list[TracedGraph] = []  # the graphs that ended at a graph break
        self.handed_on = WeakIdKeyDictionary()  # their results that still live, each with its new placeholder
        self.fallbacks: list[tuple[str, TraceOrigin]] = []
        self.breaks: list[tuple[str, TraceOrigin]] = []  # each with its reason
        # What to call in place of some torch functions and ATen ops. It may return NotImplemented.
        self.rewrites: Mapping[Any, Callable[..., Any]] = {}
        self.around_op: Callable[[TraceOrigin], AbstractContextManager[object]] = nullcontext
        self.account = CallAccount()
        self.fault: ToolError | None = None  # of the machine or of ttchop, even if the model caught it
        self.assumed = False  # it read a value that a model without weights does not have
        self.gave_values = False  # the model got values on the host, other than truth values
        self.random = False  # an op drew random numbers on the device, which are not the CPU's
        # Placeholders for the tensors that the call is not handed, by the id of the tensor.
        self.replacements: dict[int, Any] = {}
        # The values of plain attributes, which `.to` leaves on the host, by the id of their placeholder.
        self.host_tensors: dict[int, LazyValue] = {}
        self._tree = tree
        self._base = base
        self._origins = origins
        self._placeholders = placeholders
        self._error_origin: tuple[BaseException, TraceOrigin] | None = None
        self._forward_origins: list[tuple[int, TraceOrigin]] = []  # by autograd's sequence number
        self._hook_owner: ModulePath | None = None  # the module whose weight's hook is running
        self._boundary: CodeType

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Traces the module calls, torch functions and ATen ops that run meanwhile."""
        with self._tree.tracking_calls(self._wrap_call, self._base) as self._boundary, self.modes():
            yield

    @contextmanager
    def modes(self) -> Iterator[None]:
        """Passes this thread's torch functions and ATen ops to the tracer."""
        with FunctionTracingMode(self), OpTracingMode(self):
            yield

    def origin_of_error(self, error: BaseException) -> TraceOrigin:
        """Returns where an error was raised, if the tracer saw it pass."""
        if self._error_origin and self._error_origin[0] is error:
            return self._error_origin[1]
        return self._origins.unknown

    def describe(self, error: BaseException) -> str:
        """Returns an error's text. It has no stack, whose paths and lines would go stale in the store."""
        return "".join(traceback.format_exception_only(error)).strip()

    def add_break(self, reason: str, origin: TraceOrigin) -> None:
        self.breaks.append((reason, origin._replace(aten=None, original="")))

    def open_results(self) -> list[Any]:
        """Returns the tensors that the last graph hands on, whatever the module returns."""
        return []

    def dead_calls(self) -> list[TraceOrigin]:
        """Returns the calls that a compiler removed before they were made."""
        return []

    def forget_graphs(self) -> None:
        """Drops the graphs, fallbacks and graph breaks so far."""
        self.cuts.clear()
        self.fallbacks.clear()
        self.breaks.clear()

    def run_hook(self, hook: Callable[[Any], Any], owner: ModulePath, gradient: Any) -> Any:
        """Runs a weight's hook on its gradient, with the ops attributed to the module that has the weight."""
        self._hook_owner = owner
        try:
            return call_for_model(hook, gradient)
        finally:
            self._hook_owner = None

    def _wrap_call(
        self, path: ModulePath, module: Any, args: object, kwargs: object, call: Callable[[], Any]
    ) -> Any:
        """Makes one module call, and records the origin of any error in it."""
        self._record_forward(TraceOrigin(path, None))  # a custom autograd function makes its node unseen
        try:
            return call()
        except Exception as error:
            origin = self._current_origin(sys._getframe())
            self._record_error(error, origin._replace(position=raising_position(error) or origin.position))
            raise
        finally:
            caller = self._tree.running[-2:][0]  # the outermost module has none, and stands for itself
            self._record_forward(TraceOrigin(caller, None))

    def _record_forward(self, origin: TraceOrigin) -> None:
        """Records the origin of the autograd nodes that are made from now on, for their backward ops."""
        if torch.is_grad_enabled() and not torch._C._current_autograd_node():
            self._forward_origins.append((torch._C._autograd._get_sequence_nr(), origin))

    def _record_error(self, error: BaseException, origin: TraceOrigin) -> None:
        """Records where an error arose. The innermost origin is the best, also of an error that it wraps."""
        known = self._error_origin
        if known and any(cause is known[0] for cause in causes_of(error)):
            origin = known[1]
        if not known or known[0] is not error:
            self.fault = self.fault or fault_in(error)
        self._error_origin = error, origin

    def _current_origin(self, frame: FrameType | None) -> TraceOrigin:
        """Returns the origin of the call that `frame` makes. A backward op gets its forward op's module."""
        position = calling_position(frame, self._boundary)
        if node := torch._C._current_autograd_node():
            index = bisect.bisect_right(self._forward_origins, node._sequence_nr(), key=lambda pair: pair[0])
            forward = self._forward_origins[index - 1][1] if index else self._origins.unknown
            return TraceOrigin(self._hook_owner or forward.path, position or forward.position, backward=True)
        path = self._tree.running[-1] if self._tree.running else self._base
        return TraceOrigin(path, position)

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call of a torch function in its origin's scope, with `replacements` among its arguments."""
        if func in _TO_NUMPY and id(args[0]) in self.host_tensors:
            return call_for_model(func, self.host_tensors[id(args[0])](), *args[1:], **kwargs)
        if self.replacements:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda tensor: self.replacements.get(id(tensor), tensor), (args, kwargs)
            )
        origin = self._current_origin(sys._getframe())._replace(
            function=f"aten::{getattr(func, '__name__', '')}"
        )
        self._record_forward(origin)
        self.account.add_position(innermost_position(sys._getframe()))
        with self._scope(origin) as scope:
            if func in _TO_TEXT and _on_device(args[0]):  # printing turns dispatch modes off
                args = (args[0].cpu(), *args[1:])
            try:
                result = self._call(func, args, kwargs)
            except Exception as error:
                self._record_error(error, origin._replace(aten=function_call(func, args, kwargs)))
                raise
        if self._origins.latest == scope and _on_device(result) and torch._is_functional_tensor(result):
            # No ATen op followed, so torch-xla may have taken the call itself, as it takes einsum.
            self.account.add_call(scope, torch._from_functional_tensor(result), computing=True)
        # A call like `x.new_zeros(2, device="cpu")` gives a host tensor wrapped for functionalization.
        # `_as_without_a_mode` counts on host tensors being plain.
        if "device" in kwargs and getattr(result, "is_cpu", False) and torch._is_functional_tensor(result):
            return torch._from_functional_tensor(result)
        return result

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes an ATen call in its origin's scope. If it would execute the graph, the graph is cut."""
        with torch._C.DisableTorchFunction():
            origin = self._current_origin(sys._getframe())._replace(aten=aten_call(func, args, kwargs))
            if torch.Tag.nondeterministic_seeded in func.tags:
                self.random |= any(map(_on_device, args)) or _makes_on_device(kwargs)
            self.account.add_position(innermost_position(sys._getframe()))
            with self._scope(origin) as scope, self.around_op(origin), _as_without_a_mode(args, kwargs):
                if _copies_to_host(func, args, kwargs):  # a refused copy would leave its source unusable
                    self.add_break("a tensor is copied to the host", origin)
                    return self._on_host(func, args, kwargs, fallback=False)
                try:
                    result = self._call(func, args, kwargs)
                except RuntimeError as error:
                    if _REFUSED not in str(error):
                        raise
                else:
                    if not self._record_fallbacks(origin):
                        self.account.add_call(scope, result, computes(func, args, kwargs))
                    return result
                fallback = self._record_fallbacks(origin)
                self.add_break(_why_on_host(func, fallback), origin)
                return self._on_host(func, args, kwargs, fallback)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call, through its rewrite if one applies."""
        if func in self.rewrites and any(map(_on_device, args)) and "out" not in kwargs:
            result = self.rewrites[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return call_for_model(func, *args, **kwargs)

    @contextmanager
    def _scope(self, origin: TraceOrigin) -> Iterator[int]:
        """Tags the ops that are made meanwhile with an origin, and attributes any error to it.

        Yields the origin's number.
        """
        number = self._origins.add(origin)
        scope = _XLAC.profiler.scope_pusher(f"step{number}")
        try:
            yield number
        except Exception as error:
            self._record_error(error, origin)
            raise
        finally:
            del scope

    def _record_fallbacks(self, origin: TraceOrigin) -> bool:
        """Records the host fallbacks that torch-xla counted since the last op. Returns whether it had any."""
        counted = _XLAC._get_executed_fallback_ops()
        if counted:
            _XLAC._clear_xla_counters()
        names = sorted(name for name in counted if name != _SCALAR_READ)
        self.fallbacks += [(name, origin) for name in names]
        return bool(names)

    def cut(self, tensors: list[Any]) -> TracedGraph:
        """Keeps the graph that computes these tensors, and turns them into placeholders.

        Later graphs then start from them, as they would after a real execution.
        """
        if len(self.cuts) >= PLAIN_CUTS:
            tensors = [*tensors, *self.account.computed_with(tensors)]
        cut = TracedGraph.of(tensors, self._placeholders)
        self.account.add_graph(tensors)
        self.cuts.append(cut)
        for index, tensor in enumerate(tensors):
            if cut.graph.results[index].producer:
                placeholder = self._placeholders.new(tensor, "input", partial(cut.result, index))
                _XLAC._replace_xla_tensor(tensor, placeholder)
                cut.numbers[index] = self.handed_on[tensor] = len(self._placeholders.values) - 1
        return cut

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fallback: bool) -> Any:
        """Cuts the graph at an op's operands, and returns what the host would have computed.

        A result that goes back to the device is a placeholder, and is computed now only if its shape follows
        from the values. A result that stays on the host is always computed.
        """
        operands = list({id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if _on_device(leaf)}.values())
        cut = self.cut(operands)
        indexes = {id(tensor): index for index, tensor in enumerate(operands)}

        def moved(convert: Callable[[Any], Any], device: str) -> Any:
            def move(leaf: Any) -> Any:
                if isinstance(leaf, torch.device):
                    return torch.device(device)
                return convert(leaf) if leaf.is_xla else leaf

            new_args, new_kwargs = tree_map_only((torch.Tensor, torch.device), move, (args, kwargs))
            return call_for_model(func, *new_args, **new_kwargs)

        @cache
        def computed(assume: bool) -> Any:
            if not assume and any(cut.result(index) is None for index in indexes.values()):
                return None
            return moved(lambda tensor: self._value_or_ones(cut.result(indexes[id(tensor)]), tensor), "cpu")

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
                return self._as_placeholders(shapes, partial(computed, False))
        result = computed(True)
        self.gave_values |= any(_is_value(leaf, to_device) for leaf in tree_leaves(result))
        return self._as_placeholders(result, lambda: result) if to_device else result

    def _value_or_ones(self, value: Any, like: Any) -> Any:
        self.assumed |= value is None
        return torch.ones(like.shape, dtype=like.dtype) if value is None else value

    def _as_placeholders(self, like: Any, compute: Callable[[], Any]) -> Any:
        """Returns `like` with a placeholder for each tensor. `compute` gives their values when needed."""

        def value(index: int) -> Any:
            return None if compute() is None else tree_leaves(compute())[index]

        indexes = {id(leaf): index for index, leaf in enumerate(tree_leaves(like))}
        return tree_map_only(
            torch.Tensor,
            lambda leaf: self._placeholders.new(leaf, "input", partial(value, indexes[id(leaf)])),
            like,
        )


def _is_value(leaf: object, to_device: bool) -> bool:
    """Returns whether a result of the host's gives the model a number, which may then end up in a program."""
    if isinstance(leaf, torch.Tensor):
        return not to_device and leaf.dtype != torch.bool
    return leaf is not None and not isinstance(leaf, bool)


def _why_on_host(func: Any, fallback: bool) -> str:
    """Returns the reason for the graph break at an op that torch-xla cannot trace."""
    if fallback:
        return f"{func._schema.name} falls back to the host"
    return "Tensor.item()" if func._schema.name == _SCALAR_READ else f"{func._schema.name} needs values"


def _as_without_a_mode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns a context in which an op that makes a tensor on the device acts as it does without a mode.

    torch-xla wraps such a tensor for functionalization, which is off in a dispatch mode. Views of an
    unwrapped tensor are lowered in another way, and some of them wrongly.
    """
    if not _makes_on_device(kwargs) or any(map(_on_device, args)):
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


def _makes_on_device(kwargs: dict[str, Any]) -> bool:
    return getattr(kwargs.get("device"), "type", None) == "xla"


def _copies_to_host(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.copy_.default:
        return _on_device(args[1]) and not _on_device(args[0])
    return func is torch.ops.aten._to_copy.default and _on_device(args[0]) and kwargs.get("device") == _CPU


def _on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla


class FunctionTracingMode(TorchFunctionMode):  # type: ignore[misc]
    """Passes each call of a torch function to the tracer.

    That includes the calls that torch-xla takes before they become ATen ops.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._tracer.on_call(func, args, kwargs or {})


class OpTracingMode(OpMode):
    """Passes each ATen call to the tracer."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._tracer.on_op(func, args, kwargs)
