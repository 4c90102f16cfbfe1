"""Traces a module that torch.compile runs, with a backend that ends in torch-xla's bridge.

Dynamo and the backend do all their own work. The bridge would then compile each FX graph and run it, so the
first graph that failed would hide the rest. We take its place, and trace each graph as `Tracer` does.
"""

import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch_xla.core import dynamo_bridge

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import calling_position, frames_from, raising_position
from ttchop.frontends.worker.code.tree import ExecutedCode, ModuleTree, collecting_code
from ttchop.frontends.worker.patches import Bridge, inline_in_callers
from ttchop.frontends.worker.trace.account import CallAccount
from ttchop.frontends.worker.trace.fx_origins import NodeOrigins
from ttchop.frontends.worker.trace.graph_breaks import DynamoBreaks
from ttchop.frontends.worker.trace.origins import OriginTable, TraceOrigin
from ttchop.frontends.worker.trace.placeholders import Placeholders
from ttchop.frontends.worker.trace.tracer import FunctionTracingMode, OpTracingMode, Tracer
from ttchop.frontends.worker.trace.translation import Reading, Translation, is_model_code
from ttchop.records.module_paths import ModulePath
from ttchop.records.verdict import Argument, AtenCall

# The ops that mark a composite's edges, torch-xla's and ours. Their second argument is its name.
_COMPOSITE_EDGES = ("xla::mark_tensor", "ttchop::composite_edge")
# Dynamo's errors end in paths and lines, which would go stale in the store.
_QUOTED_CODE = re.compile(
    r"\s*(?:Caused by: |from user code:|Original traceback:|While executing %|Set TORCHDYNAMO_VERBOSE"
    r'|\n *File "|Hint: Your code may result in an error when running in eager).*',
    re.S,
)
# Addresses differ from run to run, and only torch 2.11 has this heading.
_NOISE = re.compile(r" at 0x[0-9a-f]+|RuntimeError when making fake tensor call\s+Explanation: ")


class CompiledTracer(Tracer):
    """A Tracer for code under torch.compile, which takes origins from the FX nodes.

    It patches torch for the life of the process. The functions that dynamo reads are added to `executed`.
    """

    sees_each_call = False

    def __init__(
        self,
        tree: ModuleTree,
        base: ModulePath,
        origins: OriginTable,
        placeholders: Placeholders,
        executed: ExecutedCode,
    ) -> None:
        super().__init__(tree, base, origins, placeholders)
        self._boundary = torch.nn.Module._call_impl.__code__
        self._first_thread = threading.get_ident()
        self._node_origin: TraceOrigin | None = None  # of the FX node that is running
        self._unfinished: list[Any] = []  # the results of the latest FX graph
        reading = Reading(executed, self.account)
        self.translation = Translation(tree, reading, self._running_module, self._record_error)
        self.nodes = NodeOrigins(self.translation, self._record_error)
        self.dynamo_breaks = DynamoBreaks(self.translation, self._running_module, self.add_break)
        Bridge.COMPILE_GRAPH.set(self._instead_of_bridge)
        inline_in_callers(_CompiledFunctionMode.__torch_function__)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with self.modes():
                yield
        except Exception as error:
            self._record_error(error, self._raising_origin(error))
            raise

    @contextmanager
    def modes(self) -> Iterator[None]:
        with _CompiledFunctionMode(self), _CompiledOpTracingMode(self):
            yield

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._node_origin or isinstance(func, torch._ops.OperatorBase):
            return call_for_model(func, *args, **kwargs)
        return super().on_call(func, args, kwargs)

    def describe(self, error: BaseException) -> str:
        inner = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
        return _NOISE.sub("", _QUOTED_CODE.sub("", super().describe(inner)))

    def open_results(self) -> list[Any]:
        return self._unfinished

    def dead_calls(self) -> list[TraceOrigin]:
        return self.nodes.dead()

    @contextmanager
    def apart(self, account: CallAccount) -> Iterator[None]:
        """Keeps the FX graph that runs meanwhile out of the trace's own graphs, and in another account."""
        self._finish_graph()
        own, self.account = self.account, account
        try:
            yield
        finally:
            self.account, self._unfinished = own, []

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Hides ttchop's own work from the trace."""
        with collecting_code(None), _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def forget_graphs(self) -> None:
        self._finish_graph()
        super().forget_graphs()

    def _instead_of_bridge(self, graph: Any, examples: object) -> Callable[..., Any]:
        """Returns a function that traces an FX graph node by node, where the bridge would compile it."""
        call_for_model(dynamo_bridge.XLAConstructorMoverPass(), graph.graph)
        tracer = self

        class Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
            """Runs an FX graph node by node, so that each op gets its node's origin."""

            def __init__(self, module: Any, caller: TraceOrigin) -> None:
                super().__init__(module)
                self.caller, self.extra_traceback = caller, False

            def get_attr(self, *target: Any) -> Any:
                found = super().get_attr(*target)  # it may be a branch of `cond`, or the body of a loop
                if not isinstance(found, torch.fx.GraphModule):
                    return found
                return lambda *args: call_for_model(Interpreter(found, self.caller).run, *args)

            def run_node(self, node: Any) -> Any:
                if not node.op.startswith("call_"):
                    return call_for_model(super().run_node, node)
                with tracer._running_node(node, self.caller):
                    return call_for_model(super().run_node, node)

        def run(*arguments: Any) -> Any:
            self._finish_graph()
            results = call_for_model(Interpreter(graph, self._current_origin(None)).run, *arguments)
            given = set(map(id, arguments))
            made = {id(one): one for one in tree_leaves(results) if getattr(one, "is_xla", False)}
            self._unfinished = [tensor for key, tensor in made.items() if key not in given]
            return results

        return run

    def _finish_graph(self) -> None:
        """Cuts the graph at the results of the latest FX graph, as on the card each of these is a program.

        The last FX graph is left open, for the export's own results.
        """
        results, self._unfinished = self._unfinished, []
        if results:
            self.cut(results)

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fallback: bool) -> Any:
        self._finish_graph()
        return super()._on_host(func, args, kwargs, fallback)

    def _scope(self, origin: TraceOrigin) -> Any:
        if origin.aten and origin.aten.name in _COMPOSITE_EDGES:
            # A composite gets this op's location, so it is given the composite's name.
            origin = origin._replace(
                aten=AtenCall(str(origin.aten.args[1].value), "default", (Argument("other"),))
            )
        return super()._scope(origin)

    @contextmanager
    def _running_node(self, node: Any, caller: TraceOrigin) -> Iterator[None]:
        """Attributes the ops that are made meanwhile to an FX node's module, line and original call."""
        outer, self._node_origin = self._node_origin, self.nodes.running(node, caller)
        self.account.add_node(self._node_origin.path, self._node_origin.position)
        try:
            with self._scope(self._node_origin):
                yield
        finally:
            self._node_origin = outer

    def _current_origin(self, frame: FrameType | None) -> TraceOrigin:
        if self._node_origin:
            return self._node_origin
        if torch._C._current_autograd_node():
            return super()._current_origin(frame)
        # Between two FX graphs, Python itself runs the model's code.
        frame = next((one for one in frames_from(frame) if is_model_code(one.f_code.co_filename)), None)
        origin = TraceOrigin(self._running_module(), calling_position(frame, self._boundary))
        latest = torch._C._autograd._get_sequence_nr() - 1  # autograd has numbered this op already
        if not self._forward_origins or self._forward_origins[-1][0] < latest:
            self._forward_origins.append((latest, origin))
        return origin

    def _running_module(self) -> ModulePath:
        """Returns the innermost module on Python's stack. Another thread's stack continues the first's."""
        frames = list(frames_from(sys._getframe(1)))  # its own frame would make a cycle that holds tensors
        if threading.get_ident() != self._first_thread:
            frames += frames_from(sys._current_frames()[self._first_thread])
        return self._innermost_module(frames[::-1])

    def _raising_origin(self, error: BaseException) -> TraceOrigin:
        """Returns the module and line that an error has come through last."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return TraceOrigin(self._innermost_module(frames), raising_position(error))

    def _innermost_module(self, frames: list[FrameType]) -> ModulePath:
        """Returns the last module that these frames call, which begin with the outermost."""
        path = self._base
        for frame in frames:
            if frame.f_code is self._boundary:
                path = self._tree.path_within(frame.f_locals["self"], path) or path
        return path


class _CompiledFunctionMode(FunctionTracingMode):
    """A FunctionTracingMode that dynamo reads at each call of a torch function.

    Tenstorrent's plugin keeps such a mode on too, and some code fails to trace under any, as NumPy's
    arithmetic does.
    """

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._tracer.on_call(func, args, kwargs or {})
        if func is torch.Tensor.unflatten:  # under a mode, dynamo cannot read the method
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


class _CompiledOpTracingMode(OpTracingMode):
    """An OpTracingMode under which dynamo still compiles, and which dynamo itself does not trace."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else dynamo would compile nothing

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)
