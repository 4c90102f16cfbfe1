"""Trace a module that torch.compile runs, with a backend that ends in torch-xla's bridge.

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
from ttchop.frontends.worker.capture.source import Place, calling_place
from ttchop.frontends.worker.capture.tree import ModuleTree, Ran, noting_code
from ttchop.frontends.worker.trace.origins import Note, Steps
from ttchop.frontends.worker.trace.placeholders import Placeholders
from ttchop.frontends.worker.trace.tracer import Ops, Tracer
from ttchop.records.module_paths import is_within
from ttchop.records.verdict import Argument, AtenCall

_COMPOSITE_END = "xla::mark_tensor"
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
# Dynamo's errors end in paths and lines, which would go stale in the store.
_QUOTED_CODE = re.compile(r"\n+(?:from user code:|Original traceback:|Set TORCHDYNAMO_VERBOSE).*", re.S)


class CompiledTracer(Tracer):
    """Its changes to torch last as long as the process."""

    def __init__(self, tree: ModuleTree, base: str, steps: Steps, slots: Placeholders, ran: Ran) -> None:
        super().__init__(tree, base, steps, slots)
        self._ran = ran
        self._boundary = torch.nn.Module._call_impl.__code__
        inner = [(id(module), path) for path, module in tree.modules.items() if is_within(path, base)]
        self._paths = dict(reversed(inner))
        self._node: Note | None = None  # of the FX node that is running
        self._unfinished: list[Any] = []  # the results of the latest FX graph
        self._places: dict[tuple[str, ...], Place | None] = {}
        dynamo_bridge.extract_compiled_graph = self._instead_of_bridge
        # Dynamo must not read our hooks: it would break the graph where the model's own code does not.
        trace_rules.add("ttchop")
        read_variable: Any = type(os.environ).__getitem__
        read_variable._torchdynamo_inline = inspect.unwrap(read_variable)
        self._read_variable = inspect.unwrap(read_variable).__code__
        as_text = torch.Tensor.__repr__  # it turns dispatch modes off, so the copy must come first
        torch.Tensor.__repr__ = lambda tensor, **rest: as_text(
            tensor.cpu() if tensor.is_xla else tensor, **rest
        )
        # What dynamo itself runs is no part of the model.
        convert_frame._compile = noting_code(None)(convert_frame._compile)
        translate = InstructionTranslatorBase.run
        InstructionTranslatorBase.run = lambda translator: self._translate(translate, translator)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._unfinished = []
        try:
            with torch.compiler.set_stance("default"), _Ops(self):
                yield
        except TorchDynamoException as error:
            error.args = (_QUOTED_CODE.sub("", str(error)),)
            raise

    def _translate(self, translate: Callable[[Any], None], translator: Any) -> None:
        """A function that dynamo reads never runs, yet the export depends on it as on one that does."""
        code = translator.f_code
        self._ran[id(code)] = code, translator.f_globals
        if code is self._read_variable:  # read it in earnest, from a frame of torch's, so that it is recorded
            torch.compiler.disable(os.environ.get)(translator.symbolic_locals["key"].as_python_constant())
        try:
            translate(translator)
        except TorchDynamoException as error:
            if _is_models(code.co_filename) and not isinstance(error, BackendCompilerFailed):
                path = self._below(self._running(), translator.nn_module_stack)
                self._note_error(error, Note(path, _place(code, translator.lineno)))
            raise

    def _instead_of_bridge(self, graph: Any, examples: object) -> Callable[..., Any]:
        dynamo_bridge.XLAConstructorMoverPass()(graph.graph)
        tracer = self

        class Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
            def run_node(self, node: Any) -> Any:
                with tracer._at(node, self.caller):
                    return super().run_node(node)

        def run(*arguments: Any) -> Any:
            self._finish_graph()
            interpreter = Interpreter(graph)
            interpreter.caller, interpreter.extra_traceback = self._here(None), False
            results = interpreter.run(*arguments)
            self._unfinished = [one for one in tree_leaves(results) if getattr(one, "is_xla", False)]
            return results

        return run

    def _finish_graph(self) -> None:
        """On the card each FX graph is a program. The last is left open, for the export's own results."""
        results, self._unfinished = self._unfinished, []
        if results:
            self.cut(list({id(tensor): tensor for tensor in results}.values()))

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fallback: bool) -> Any:
        self._finish_graph()
        return super()._on_host(func, args, kwargs, fallback)

    def _scope(self, note: Note) -> Any:
        if note.aten and note.aten.name == _COMPOSITE_END:  # a composite has its place, and is better named
            note = note._replace(aten=AtenCall(str(note.aten.args[1].value), "default", (Argument("other"),)))
        return super()._scope(note)

    @contextmanager
    def _at(self, node: Any, caller: Note) -> Iterator[None]:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")[::-1]
        frames = [frame for frame in frames if _is_models(frame[0])]
        frames.sort(key=lambda frame: owner(frame[0]) != "user")
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        place = self._find(*frames[0]) if frames else None
        self._node = Note(self._below(caller.path, modules), place, None, caller.backward)
        try:
            with self._scope(self._node):
                yield
        finally:
            self._node = None

    def _here(self, frame: FrameType | None) -> Note:
        if self._node:
            return self._node
        if torch._C._current_autograd_node():
            return super()._here(frame)
        while frame and not _is_models(frame.f_code.co_filename):  # between two graphs, Python itself runs
            frame = frame.f_back
        note = Note(self._running(), calling_place(frame, self._boundary, self._top))
        latest = torch._C._autograd._get_sequence_nr() - 1  # autograd has numbered this op already
        if not self._forward_notes or self._forward_notes[-1][0] < latest:
            self._forward_notes.append((latest, note))
        return note

    def _running(self) -> str:
        """The innermost module that Python is in."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code is self._boundary and (path := self._paths.get(id(frame.f_locals["self"]))):
                return path
            frame = frame.f_back
        return self._base

    def _below(self, running: str, modules: dict[str, tuple[str, type]]) -> str:
        """The innermost of the modules that dynamo entered. It names them like `L['self'].layers.0`."""
        for expression, kind in reversed(modules.values()):
            module = self._tree.modules[running]
            for word in re.findall(r"\w+", expression):
                child = module._modules.get(word)
                module = module if child is None else child
            if type(module) is kind and id(module) in self._paths:
                return self._paths[id(module)]
        return running

    def _find(self, file: str, line: str, name: str) -> Place | None:
        if (file, line, name) not in self._places:
            codes = [code for code, _ in list(self._ran.values()) if code.co_filename == file]
            # The code that dynamo writes to go on after a break has the lines of the real one.
            places = (
                _place(code, int(line)) for code in codes if name.startswith(("torch_dynamo_", code.co_name))
            )
            self._places[file, line, name] = next(filter(None, places), None)
        return self._places[file, line, name]


def _is_models(file: str) -> bool:
    # tt_torch stands in every stack, and built from source it lies where the user's code does.
    return owner(file) in ("user", "library") and not file.startswith("<") and "/tt_torch/" not in file


def _place(code: CodeType, line: int) -> Place | None:
    return next(((code, offset) for offset, _, number in code.co_lines() if number == line), None)


class _Ops(Ops):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else dynamo would compile nothing

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)
