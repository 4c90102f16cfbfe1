"""Every change that ttchop makes to torch and torch-xla. No other file sets an attribute of theirs.

Each name is declared with the parameters that ttchop relies on, and `check` holds a table against what is
installed. So a release that moved or changed one stops the worker as it starts, and not within some export.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from ttchop.errors import ToolError
from ttchop.own_code import PACKAGE

KNOWN_RELEASES = ("2.9", "2.11")  # of torch


class Name(Enum):
    """A name in torch or torch-xla, as `module:attribute`, with its parameters if it is a Python function.

    A last `...` stands for parameters that ttchop only passes on. An `optional` name is not in every release.
    """

    def __init__(self, path: str, parameters: str | None = None, optional: bool = False) -> None:
        self.path, self.parameters, self.optional = path, parameters, optional

    def get(self) -> Any:
        """Returns what has the name now."""
        return pkgutil.resolve_name(self.path)

    def exists(self) -> bool:
        try:
            self.get()
        except (ImportError, AttributeError):
            return False
        return True

    def set(self, value: Any) -> None:
        """Gives the name to `value` for the life of the process."""
        setattr(*self._place(), value)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """Replaces a function or method by `wrapper`, which gets the real one as its first argument."""
        real = self.get()
        self.set(lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    def replaced(self, value: Any) -> Any:
        """Returns a patch of unittest.mock, within which `value` has the name."""
        return patch.object(*self._place(), value)

    def difference(self) -> str | None:
        """Returns how the installed release differs from the declaration, or None if it does not."""
        if not self.exists():
            return None if self.optional else "is missing"
        if self.parameters is None:
            return None
        if not callable(self.get()):
            return "is not a function"
        found, wanted = list(inspect.signature(self.get()).parameters), self.parameters.split()
        fits = found[: len(wanted) - 1] == wanted[:-1] if wanted[-1:] == ["..."] else found == wanted
        return None if fits else f"takes ({', '.join(found)}), not ({', '.join(wanted)})"

    def _place(self) -> tuple[Any, str]:
        holder, _, name = self.path.replace(":", ":.").rpartition(".")
        return pkgutil.resolve_name(holder.replace(":.", ":")), name


class Torch(Name):
    """What the capture changes, under every front end."""

    MODULE_CALL = "torch.nn:Module._call_impl", "self args kwargs"
    RUN_BACKWARD = "torch.autograd:_engine_run_backward", "t_outputs ..."
    LOAD = "torch:load", "f ..."
    START_SAVING = "torch.serialization:_open_zipfile_writer", "name_or_buffer"
    FIND_OP = "torch._ops:_OpNamespace.__getattr__", "self op_name"
    ADD_KERNEL = "torch.library:Library.impl", "self op_name fn ..."
    ADD_PYTHON_KERNEL = "torch._ops:OperatorBase.py_impl", "self k"
    ADD_DECOMPOSITION = "torch._decomp:_add_op_to_registry", "registry op fn"
    IS_COMPILING = "torch.compiler:_is_compiling_flag"
    PROGRESS_BAR = "torch.fx.interpreter:tqdm"
    RULE_TABLES = "torch._dynamo.trace_rules"
    ID_SET = "torch._dynamo.trace_rules:FunctionIdSet"


class ValueRead(Name):
    """The methods through which Python gets at a tensor's values. The load and the capture watch them."""

    ITEM = "torch:Tensor.item"
    LIST = "torch:Tensor.tolist"
    ARRAY = "torch:Tensor.numpy"
    SHARED_ARRAY = "torch:Tensor.__dlpack__"
    FLOAT = "torch:Tensor.__float__"
    INTEGER = "torch:Tensor.__int__"
    INDEX = "torch:Tensor.__index__"
    COMPLEX = "torch:Tensor.__complex__"


class Xla(Name):
    """What an export changes in torch-xla, and what torch-xla has changed in torch."""

    STEP_MARKER = "torch_xla:_XLAC._xla_step_marker"
    SYNC = "torch_xla:_XLAC._xla_sync_multi"
    SET_OPTIONS = "torch_xla:set_custom_compile_options", None, True  # these two are Tenstorrent's
    SET_NATIVE_OPTIONS = "torch_xla:_XLAC._set_custom_compile_options", None, True
    SET_DEVICE_TYPE = "torch_xla.runtime:set_device_type", "pjrt_device"
    DEVICE_COUNT = "torch_xla.runtime:global_runtime_device_count"
    USE_SPMD = "torch_xla.runtime:use_spmd"
    GRU = "torch.nn:GRU"


class Bridge(Name):
    """Where a backend of torch.compile hands a graph to torch-xla."""

    COMPILE_GRAPH = "torch_xla.core.dynamo_bridge:extract_compiled_graph", "xla_model xla_args ..."


class Dynamo(Name):
    """What the front ends that go through torch.compile change in dynamo, FX and AOTAutograd."""

    COMPILE_FRAME = "torch._dynamo.convert_frame:_compile", "code ..."
    TRANSLATE = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.run", "self"
    ENTER_MODULE = "torch._dynamo.variables.nn_module:record_nn_module_stack", "module_key source tx mod"
    CREATE_NODE = "torch._dynamo.output_graph:SubgraphTracer.create_node", "self ..."
    RUN_FAKE_NODE = "torch._dynamo.utils:run_node", "tracer node args kwargs nnmodule"
    RUN_FOR_CONSTANT = "torch._dynamo.variables.functions:invoke_and_store_as_constant", "..."
    RUN_CUSTOM_BACKWARD = "torch.autograd.function:BackwardCFunction.apply", "self ..."
    REFUSE = "torch._dynamo.exc:Unsupported.__init__", "self msg ..."
    END_GRAPH = "torch._dynamo.output_graph:OutputGraph.compile_subgraph", "self tx reason ..."
    ERASE_NODE = "torch.fx:Graph.erase_node", "self to_erase"
    REPLACE_NODE = "torch.fx:Node.replace_all_uses_with", "self replace_with ..."
    INTERPRET_NODE = "torch.fx:Interpreter.run_node", "self n"

    INLINE_CALL = (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.inline_user_function_return",
        "self fn args kwargs",
    )
    MODULE_ATTRIBUTE = "torch._dynamo.variables.nn_module:NNModuleVariable.var_getattr", "self tx name"
    STORE_ATTRIBUTE = "torch._dynamo.side_effects:SideEffects.store_attr", "self item name value"
    MUTATE = "torch._dynamo.side_effects:SideEffects.mutation", "self var"

    TENSOR_REPR = "torch:Tensor.__repr__", "self ..."
    TENSOR_FORMAT = "torch:Tensor.__format__", "self format_spec"
    START_STREAMS = "torch._dynamo.variables.streams:SymbolicStreamState.__init__", "self", True
    HAS_ACCELERATOR = "torch.accelerator:is_available", ""

    FUNCTION_NAME = "torch._dynamo.symbolic_convert:get_funcname", "filename lineno"
    HASH_FILE = "torch._dynamo.pgo:_hash_containing_file", "filepath"
    PROFILE_GUARDS = "torch._dynamo.guards:profile_guard_manager"
    BISECTED_BACKEND = "torch._inductor.compiler_bisector:CompilerBisector.get_backend", ""

    INLINE_LAYERS = "torch._dynamo:config.inline_inbuilt_nn_modules"
    RECOMPUTE_VIEWS = "torch._functorch.config:recompute_views"
    CHECK_ALIASING = "torch._functorch.config:check_custom_op_aliasing", None, True

    SKIPPED_PATHS = "torch._dynamo.trace_rules:SKIP_DIRS"
    SKIP_PACKAGE = "torch._dynamo.trace_rules:add", "import_name"
    SKIP_CODE = "torch._dynamo.eval_frame:skip_code", "code"
    RULES = "torch._dynamo.trace_rules:get_torch_obj_rule_map", ""
    INLINING_RULE = "torch._dynamo.variables:UserFunctionVariable"


def check(*tables: type[Name]) -> None:
    """Raises ToolError if a name is not as declared. It is called before any of these is patched."""
    found = [
        f"{name.path.replace(':', '.')} {difference}"
        for table in tables
        for name in table
        if (difference := name.difference())
    ]
    if found:
        raise unknown_release(found)


def unknown_release(differences: list[str]) -> ToolError:
    """Returns the error for a torch or torch-xla that differs in these ways from those that ttchop knows."""
    xla = sys.modules.get("torch_xla")
    installed = f"torch {torch.__version__}" + (f" with torch-xla {xla.__version__}" if xla else "")
    return ToolError(
        f"ttchop does not know {installed}: {'; '.join(differences)}."
        f" It knows torch {' and '.join(KNOWN_RELEASES)}. Upgrade ttchop, or install one of those releases"
        " with the torch-xla that is built for it."
    )


def prepare_torch() -> None:
    """Checks the names that every front end needs, and takes away FX's hidden progress bar."""
    check(Torch, ValueRead, Xla)
    # It starts a thread, and its code would count as the model's.
    Torch.PROGRESS_BAR.set(lambda **settings: SimpleNamespace(update=lambda steps: None))


def prepare_dynamo() -> None:
    """Checks dynamo's names, turns off what it does besides compiling, and keeps it out of ttchop's code."""
    check(Dynamo, Bridge)
    # Dynamo must not read our hooks: it would break the graph where the model's own code does not.
    parts = set(os.listdir(PACKAGE)) - {"own_tt_torch"}  # that is the model's code
    Dynamo.SKIPPED_PATHS.get().extend(os.path.join(PACKAGE, part) for part in sorted(parts))
    Dynamo.SKIP_PACKAGE.get()(__name__)  # which also has dynamo read that list again
    # These serve logs, profiles and debugging. They take time, or read files that the export would depend on.
    Dynamo.FUNCTION_NAME.set(lambda filename, lineno: "")
    Dynamo.HASH_FILE.set(lambda filepath: "")
    Dynamo.PROFILE_GUARDS.set(lambda *guarded: 0.0)
    Dynamo.BISECTED_BACKEND.set(lambda: None)
    if Dynamo.CHECK_ALIASING.exists():  # it runs a graph under one more mode, which raises if $CI is set
        Dynamo.CHECK_ALIASING.set(False)
    if Dynamo.START_STREAMS.exists():
        Dynamo.START_STREAMS.wrap(_without_accelerator)


def _without_accelerator(start: Callable[[Any], None], streams: Any) -> None:
    """Keeps dynamo from asking for the current stream, which a device that Python registered cannot give."""
    with Dynamo.HAS_ACCELERATOR.replaced(lambda: False):
        start(streams)


def inline_in_callers(function: Any) -> None:
    """Has dynamo read a function of ttchop's as part of its caller, and never as a graph of its own."""
    Dynamo.RULES.get()()[function] = Dynamo.INLINING_RULE.get()
    Dynamo.SKIP_CODE.get()(function.__code__)


def marked_callables() -> dict[str, set[int]]:
    """Returns dynamo's own sets of the callables that it treats specially, by id, whichever this release has.

    A model adds to them with decorators such as `allow_in_graph`. Those for Python and NumPy never change.
    """
    return {
        name: ids()
        for name, ids in sorted(vars(Torch.RULE_TABLES.get()).items())
        if isinstance(ids, Torch.ID_SET.get()) and not name.startswith(("_builtin_", "_numpy_"))
    }


@contextmanager
def mode_hidden_from(kernel: Any) -> Iterator[None]:
    """Makes a higher-order op's kernel see no dispatch mode.

    Some of these kernels assert that no mode is on, though they work as well under one.
    """
    names, asks = getattr(kernel, "__globals__", {}), "_get_current_dispatch_mode"
    before = names.get(asks)
    if before:
        names[asks] = lambda: None
    try:
        yield
    finally:
        if before:
            names[asks] = before
