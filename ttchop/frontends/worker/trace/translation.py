"""Follows dynamo as it translates the model's bytecode: what it reads, and where each FX node comes from.

Dynamo has no interface for any of this, so its functions are wrapped for the life of the process.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import CodePosition
from ttchop.frontends.worker.code.tree import ExecutedCode, ModuleTree, collecting_code
from ttchop.frontends.worker.patches import Dynamo
from ttchop.frontends.worker.trace.origins import TraceOrigin, function_call, position_in
from ttchop.records.export import Site
from ttchop.records.module_paths import ModulePath

if TYPE_CHECKING:  # it needs torch-xla
    from ttchop.frontends.worker.trace.account import CallAccount

# Keys in a node's meta["custom"], which AOTAutograd copies to the nodes that it makes of that node.
NODE_NUMBER = "ttchop node"
ORIGINAL_CALL = "ttchop call"  # set by a pass that replaces the call

_COMPILE_CHECKS = frozenset({"is_compiling", "is_dynamo_compiling"})


@dataclass
class Reading:
    """What dynamo has read for one trace. A function that it reads never runs, yet it counts as executed."""

    executed: ExecutedCode
    account: "CallAccount"
    unread: ExecutedCode = field(default_factory=dict)  # what really ran meanwhile, which dynamo did not see


class Translation:
    """What dynamo is translating. It is added to `reading`, which a template replaces with its own.

    `running` gives the module that Python itself is in, and `on_error` is told where an error arose.
    """

    def __init__(
        self,
        tree: ModuleTree,
        reading: Reading,
        running: Callable[[], ModulePath],
        on_error: Callable[[BaseException, TraceOrigin], None],
    ) -> None:
        self.origins: list[tuple[ModulePath, TraceOrigin]] = []  # by node number, after the running module
        self.origin_of_error = TraceOrigin(ModulePath(""), None)  # of the latest that ended a translation
        self.reading = reading
        self._tree = tree
        self._running = running
        self._on_error = on_error
        self._outermost = ModulePath("")  # the running module, while a frame is translated
        self._stack: list[Any] = []  # the translators that dynamo is in, and what `within` adds
        read_variable: Any = type(os.environ).__getitem__
        read_variable._torchdynamo_inline = inspect.unwrap(read_variable)
        self._read_variable = inspect.unwrap(read_variable).__code__
        self._real_texts = Dynamo.TENSOR_REPR.get(), Dynamo.TENSOR_FORMAT.get()
        Dynamo.COMPILE_FRAME.wrap(self._compile)
        Dynamo.TRANSLATE.wrap(self._translate)
        Dynamo.ENTER_MODULE.wrap(self._entering)
        Dynamo.CREATE_NODE.wrap(self._create_node)
        Dynamo.RUN_FAKE_NODE.wrap(self._run_node)
        Dynamo.RUN_FOR_CONSTANT.wrap(self._run_for_real)
        Dynamo.RUN_CUSTOM_BACKWARD.wrap(self._run_for_real)  # AOTAutograd runs it as it traces a gradient

    def origin(self) -> TraceOrigin:
        """Returns the module and line that dynamo is at, by the rule of `calling_position`."""
        library = None
        for entry in reversed(self._stack):
            if isinstance(entry, str):
                if library:
                    break
            elif isinstance(entry, Site):
                return TraceOrigin(self.module(), entry)
            elif is_model_code(file := entry.f_code.co_filename):
                if owner(file) == "user":
                    return TraceOrigin(self.module(), _position(entry))
                library = library or _position(entry)
        layer = getattr(type(self._tree.modules.get(self.module())), "forward", None)
        is_torchs = inspect.isfunction(layer) and owner(layer.__code__.co_filename) == "torch"
        return TraceOrigin(self.module(), library or ((layer.__code__, 0) if layer and is_torchs else None))

    def origin_of_call(self, number: int, node: Any) -> TraceOrigin:
        """Returns the origin of one of dynamo's nodes, with the call that it makes."""
        origin, original = self.origins[number][1], node.meta["custom"].get(ORIGINAL_CALL, "")
        if original or node.op == "call_module":
            return origin._replace(original=original)
        args, kwargs = torch.fx.node.map_arg(
            (node.args, node.kwargs), lambda one: one.meta.get("example_value")
        )
        call = function_call(node.target, args, kwargs)
        return origin._replace(aten=call, original="" if call else getattr(node.target, "__name__", ""))

    def module(self) -> ModulePath:
        """Returns the module that dynamo is in."""
        paths = (ModulePath(entry) for entry in reversed(self._stack) if isinstance(entry, str))
        return next(paths, self._outermost)

    def _compile(self, compile_frame: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # What dynamo itself runs is no part of the model. That includes printing the tensors that it guards.
        with collecting_code(None), _tensors_as_text(*map(_without_values, self._real_texts)):
            self._outermost = self._running()
            return call_for_model(compile_frame, *args, **kwargs)

    def _translate(self, translate: Callable[[Any], None], translator: Any) -> None:
        code = translator.f_code
        self.reading.executed[id(code)] = code, translator.f_globals
        if code is self._read_variable:
            # Really read the variable, and from a frame of torch's, so that the recorder counts it.
            torch.compiler.disable(os.environ.get)(translator.symbolic_locals["key"].as_python_constant())
        if not _COMPILE_CHECKS.isdisjoint(code.co_names) and is_model_code(code.co_filename):
            self.reading.account.add_branching(self.module())
        self._stack.append(translator)
        try:
            call_for_model(translate, translator)
        except TorchDynamoException as error:
            if not isinstance(error, BackendCompilerFailed):
                self.origin_of_error = self.origin()
                self._on_error(error, self.origin_of_error)
            raise
        finally:
            self._stack.pop()

    @contextmanager
    def _entering(self, enter: Any, key: str, source: Any, translator: Any, module: Any) -> Iterator[None]:
        caller = self.module()
        with (
            self.within(self._tree.path_within(module, caller) or caller),
            enter(key, source, translator, module),
        ):
            yield

    @contextmanager
    def within(self, path: ModulePath, site: Site | None = None) -> Iterator[None]:
        """Attributes what dynamo reads meanwhile to this module, and to a `site` in the user's code."""
        depth = len(self._stack)
        self._stack += filter(None, (path, site))
        try:
            yield
        finally:
            del self._stack[depth:]

    @contextmanager
    def code_read(self) -> Iterator[ExecutedCode]:
        """Yields the code that dynamo reads meanwhile, whether or not it has read it before."""
        outer = self.reading
        self.reading = inner = Reading({}, outer.account, outer.unread)
        try:
            yield inner.executed
        finally:
            self.reading = outer
            outer.executed.update(inner.executed)

    def _create_node(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        node = call_for_model(create, *args, **kwargs)
        node.meta["custom"] = node.meta.get("custom", {}) | {NODE_NUMBER: len(self.origins)}
        self.origins.append((self._outermost, self.origin()))
        for entry in self._stack:
            if isinstance(entry, Site):
                self.reading.account.add_read_site(entry)
            elif not isinstance(entry, str):
                self.reading.account.add_read(entry.f_code, entry.current_instruction.positions or ())
        return node

    def _run_node(self, run: Any, tracer: Any, node: Any, args: Any, kwargs: Any, layer: Any) -> Any:
        """Lets dynamo run a node on fake tensors. Code of the model's may run within it, unread."""
        involved = [node.target if layer is None else layer, *tree_leaves((args, kwargs))]
        if any(isinstance(one, torch.nn.Module) for one in involved):
            self.reading.account.add_layer(self.module())
        try:
            with nullcontext() if all(map(_is_native, involved)) else self._collecting():  # that is slow
                return call_for_model(run, tracer, node, args, kwargs, layer)
        except RuntimeError as error:
            origin = self.origin_of_call(node.meta["custom"][NODE_NUMBER], node)
            self._on_error(error.__cause__ or error, origin)  # dynamo raises anew from the cause
            raise

    def _run_for_real(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _tensors_as_text(*self._real_texts), self._collecting():
            return call_for_model(run, *args, **kwargs)

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Counts the functions that run meanwhile as executed, and all their calls as read."""
        ran: ExecutedCode = {}
        try:
            with collecting_code(ran):
                yield
        finally:
            self.reading.executed.update(ran)
            self.reading.unread.update(ran)
            for code, _ in ran.values():
                for positions in code.co_positions() if is_model_code(code.co_filename) else ():
                    self.reading.account.add_read(code, positions)


def is_model_code(file: str) -> bool:
    """Returns whether a file is the user's or a library's, and not part of the toolchain."""
    # tt_torch is in every stack, and when it is built from source, its files look like the user's.
    return owner(file) in ("user", "library") and not file.startswith("<") and "/tt_torch/" not in file


@contextmanager
def _tensors_as_text(by_repr: Callable[..., str], by_format: Callable[..., str]) -> Iterator[None]:
    with Dynamo.TENSOR_REPR.replaced(by_repr), Dynamo.TENSOR_FORMAT.replaced(by_format):
        yield


def _without_values(to_text: Callable[..., str]) -> Callable[..., Any]:
    """Returns a method like `to_text` that reads no values, as that would execute the graph so far."""
    return lambda tensor, *args, **kwargs: (
        call_for_model(to_text, tensor, *args, **kwargs) if isinstance(tensor, FakeTensor) else "tensor(...)"
    )


def _is_native(value: Any) -> bool:
    """Returns whether a node's target or argument is torch's or Python's, and has no code in Python."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value).startswith("aten.")
    if callable(value):
        return inspect.isbuiltin(value) or inspect.ismethoddescriptor(value)
    return type(value).__module__.partition(".")[0] in ("builtins", "torch")


def _position(translator: Any) -> CodePosition:
    """Returns the instruction that a translator is at. Its own offsets are those of rewritten code."""
    return position_in(translator.f_code, translator.current_instruction.positions)
