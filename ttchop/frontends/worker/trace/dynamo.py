"""Traces a module that torch.compile runs, with a backend that ends in torch-xla's bridge.

Dynamo and the backend do all their own work. The bridge would then compile each FX graph and run it, so the
first graph that failed would hide the rest. We take its place, and trace each graph as `Tracer` does.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.utils._pytree import tree_leaves
from torch_xla.core import dynamo_bridge

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.capture.blame import call_for_model
from ttchop.frontends.worker.capture.source import CodePosition, calling_position, frames_from
from ttchop.frontends.worker.capture.tree import ExecutedCode, ModuleTree, collecting_code
from ttchop.frontends.worker.trace.origins import OriginTable, TraceOrigin
from ttchop.frontends.worker.trace.placeholders import Placeholders
from ttchop.frontends.worker.trace.tracer import OpTracingMode, Tracer
from ttchop.records.module_paths import ModulePath, is_within
from ttchop.records.verdict import Argument, AtenCall

_COMPOSITE_END = "xla::mark_tensor"
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
# Dynamo's errors end in paths and lines, which would go stale in the store.
_QUOTED_CODE = re.compile(r"\n+(?:from user code:|Original traceback:|Set TORCHDYNAMO_VERBOSE).*", re.S)


class CompiledTracer(Tracer):
    """A Tracer for code under torch.compile, which takes origins from the FX nodes.

    It patches torch for the life of the process. The functions that dynamo reads are added to `executed`.
    """

    def __init__(
        self,
        tree: ModuleTree,
        base: ModulePath,
        origins: OriginTable,
        placeholders: Placeholders,
        executed: ExecutedCode,
    ) -> None:
        super().__init__(tree, base, origins, placeholders)
        self._executed = executed
        self._boundary = torch.nn.Module._call_impl.__code__
        inner = [(id(module), path) for path, module in tree.modules.items() if is_within(path, base)]
        self._paths = dict(reversed(inner))
        self._node_origin: TraceOrigin | None = None  # of the FX node that is running
        self._unfinished: list[Any] = []  # the results of the latest FX graph
        self._positions: dict[tuple[str, ...], CodePosition | None] = {}
        dynamo_bridge.extract_compiled_graph = self._instead_of_bridge
        # Dynamo must not read our hooks: it would break the graph where the model's own code does not.
        trace_rules.add("ttchop")
        read_variable: Any = type(os.environ).__getitem__
        read_variable._torchdynamo_inline = inspect.unwrap(read_variable)
        self._read_variable = inspect.unwrap(read_variable).__code__
        as_text = torch.Tensor.__repr__  # printing turns dispatch modes off, so copy to the host first
        torch.Tensor.__repr__ = lambda tensor, **rest: call_for_model(
            as_text, tensor.cpu() if tensor.is_xla else tensor, **rest
        )
        # What dynamo itself runs is no part of the model.
        convert_frame._compile = collecting_code(None)(convert_frame._compile)
        translate = InstructionTranslatorBase.run
        InstructionTranslatorBase.run = lambda translator: self._translate(translate, translator)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._unfinished = []
        try:
            with torch.compiler.set_stance("default"), self.modes():
                yield
        except TorchDynamoException as error:
            error.args = (_QUOTED_CODE.sub("", str(error)),)
            raise

    @contextmanager
    def modes(self) -> Iterator[None]:
        with _CompiledOpTracingMode(self):
            yield

    def _translate(self, translate: Callable[[Any], None], translator: Any) -> None:
        """Lets dynamo translate one function, and counts the function as executed.

        A function that dynamo reads never runs, yet the export depends on it as on one that does.
        """
        code = translator.f_code
        self._executed[id(code)] = code, translator.f_globals
        if code is self._read_variable:
            # Really read the variable, and from a frame of torch's, so that the recorder counts it.
            torch.compiler.disable(os.environ.get)(translator.symbolic_locals["key"].as_python_constant())
        try:
            call_for_model(translate, translator)
        except TorchDynamoException as error:
            if _is_model_code(code.co_filename) and not isinstance(error, BackendCompilerFailed):
                path = self._inlined_module(self._running_module(), translator.nn_module_stack)
                self._record_error(error, TraceOrigin(path, _position_of_line(code, translator.lineno)))
            raise

    def _instead_of_bridge(self, graph: Any, examples: object) -> Callable[..., Any]:
        """Returns a function that traces an FX graph node by node, where the bridge would compile it."""
        call_for_model(dynamo_bridge.XLAConstructorMoverPass(), graph.graph)
        tracer = self

        class Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
            """Runs an FX graph node by node, so that each op gets its node's origin."""

            def run_node(self, node: Any) -> Any:
                with tracer._running_node(node, self.caller):
                    return call_for_model(super().run_node, node)

        def run(*arguments: Any) -> Any:
            self._finish_graph()
            interpreter = Interpreter(graph)
            interpreter.caller, interpreter.extra_traceback = self._current_origin(None), False
            results = call_for_model(interpreter.run, *arguments)
            self._unfinished = [one for one in tree_leaves(results) if getattr(one, "is_xla", False)]
            return results

        return run

    def _finish_graph(self) -> None:
        """Cuts the graph at the results of the latest FX graph, as on the card each of these is a program.

        The last FX graph is left open, for the export's own results.
        """
        results, self._unfinished = self._unfinished, []
        if results:
            self.cut(list({id(tensor): tensor for tensor in results}.values()))

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fallback: bool) -> Any:
        self._finish_graph()
        return super()._on_host(func, args, kwargs, fallback)

    def _scope(self, origin: TraceOrigin) -> Any:
        if origin.aten and origin.aten.name == _COMPOSITE_END:
            # A composite gets this op's location, so it is given the composite's name.
            origin = origin._replace(
                aten=AtenCall(str(origin.aten.args[1].value), "default", (Argument("other"),))
            )
        return super()._scope(origin)

    @contextmanager
    def _running_node(self, node: Any, caller: TraceOrigin) -> Iterator[None]:
        """Attributes the ops that are made meanwhile to an FX node's module and source line."""
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")[::-1]
        for file, line, _ in frames:
            self.account.add_line(file, int(line))
        frames = [frame for frame in frames if _is_model_code(frame[0])]
        frames.sort(key=lambda frame: owner(frame[0]) != "user")
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        position = self._find_position(*frames[0]) if frames else None
        self._node_origin = TraceOrigin(
            self._inlined_module(caller.path, modules), position, backward=caller.backward
        )
        try:
            with self._scope(self._node_origin):
                yield
        finally:
            self._node_origin = None

    def _current_origin(self, frame: FrameType | None) -> TraceOrigin:
        if self._node_origin:
            return self._node_origin
        if torch._C._current_autograd_node():
            return super()._current_origin(frame)
        # Between two FX graphs, Python itself runs the model's code.
        frame = next((one for one in frames_from(frame) if _is_model_code(one.f_code.co_filename)), None)
        origin = TraceOrigin(self._running_module(), calling_position(frame, self._boundary))
        latest = torch._C._autograd._get_sequence_nr() - 1  # autograd has numbered this op already
        if not self._forward_origins or self._forward_origins[-1][0] < latest:
            self._forward_origins.append((latest, origin))
        return origin

    def _running_module(self) -> ModulePath:
        """Returns the innermost module on Python's stack."""
        for frame in frames_from(sys._getframe()):
            if frame.f_code is self._boundary and (path := self._paths.get(id(frame.f_locals["self"]))):
                return path
        return self._base

    def _inlined_module(self, running: ModulePath, modules: dict[str, tuple[str, type]]) -> ModulePath:
        """Returns the innermost of the modules that dynamo entered from `running`.

        Dynamo names them like `L['self'].layers.0`.
        """
        for expression, kind in reversed(modules.values()):
            module = self._tree.modules[running]
            for word in re.findall(r"\w+", expression):
                child = module._modules.get(word)
                module = module if child is None else child
            if type(module) is kind and id(module) in self._paths:
                return self._paths[id(module)]
        return running

    def _find_position(self, file: str, line: str, name: str) -> CodePosition | None:
        """Returns the position in executed code of one frame of an FX node's stack trace."""
        if (file, line, name) not in self._positions:
            codes = [code for code, _ in list(self._executed.values()) if code.co_filename == file]
            # The code that dynamo writes to go on after a break has the lines of the real one.
            positions = (
                _position_of_line(code, int(line))
                for code in codes
                if name.startswith(("torch_dynamo_", code.co_name))
            )
            self._positions[file, line, name] = next(filter(None, positions), None)
        return self._positions[file, line, name]


def _is_model_code(file: str) -> bool:
    """Returns whether a file is the user's or a library's, and not part of the toolchain."""
    # tt_torch is in every stack, and when it is built from source, its files look like the user's.
    return owner(file) in ("user", "library") and not file.startswith("<") and "/tt_torch/" not in file


def _position_of_line(code: CodeType, line: int) -> CodePosition | None:
    """Returns the position of a line's first instruction, or None if `code` lacks that line."""
    return next(((code, offset) for offset, _, number in code.co_lines() if number == line), None)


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
