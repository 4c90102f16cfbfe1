"""Applies workarounds to a loaded model, and compares a candidate with the original in PyTorch."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_leaves

from ttchop.deps.ownership import display
from ttchop.errors import InputError
from ttchop.frontends.messages import Compare
from ttchop.frontends.worker.blame import call_for_model, fault_in, raise_for_model
from ttchop.frontends.worker.code.source import frames_from
from ttchop.frontends.worker.load.chips import offer_chips
from ttchop.frontends.worker.load.choice import load_named
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.user_file import user_code
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.key_text import returned_tensors
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.job import Tolerance
from ttchop.records.options import Options
from ttchop.records.verdict import Comparison
from ttchop.records.workaround import Equality
from ttchop.targets.worker.compare import compare
from ttchop_cache import digest

_OF_A_MODEL = Tolerance(Options().pcc, None)
# One op must be right to within its rounding: the largest error, by the bytes of the result's floats.
_OF_AN_OP = {1: 0.25, 2: 0.02, 4: 1e-4, 8: 1e-9}
_DEEPEST = 8  # calls of a rewrite within itself


def apply_workarounds(loaded: ModelAndInputs, sources: Sequence[str]) -> None:
    """Runs the code of each workaround, and has it change the model."""
    for source in sources:
        with user_code("applying a workaround"):
            loaded.model = _run(source)["apply"](loaded.model)


def _run(source: str) -> dict[str, Any]:
    """Returns the names that a workaround defines. It has no file, so its ops count as their caller's."""
    module = ModuleType(f"workaround_{digest(source.encode())}")
    sys.modules[module.__name__] = module  # dynamo imports a function's module by its name
    exec(compile(source, "<workaround>", "exec"), vars(module))
    return vars(module)


def compare_last_workaround(request: Compare) -> Equality:
    """Compares the model that has all of the spec's workarounds with the one that lacks the last.

    A rewrite of an op is compared call by call, on the operands that the model gives it.
    """
    *earlier, last = request.spec.workarounds
    offer_chips(request.chips)

    def results(*sources: str) -> list[Any]:
        loaded, _ = load_named(request.spec, request.as_on_a_card and request.spec.options.backward)
        apply_workarounds(loaded, [*earlier, *sources])
        with user_code("the model's forward pass"):
            return returned_tensors(loaded.forward_pass(HostCopies())())

    def equality(names: dict[str, Any]) -> Equality:
        if "rewrite" not in names:
            expected = results()
            return _equality([_compare(expected, results(last), _OF_A_MODEL)] if expected else [])
        with _comparing_calls(names, request.spec.folder) as calls:
            results()
        return calls.equality()

    try:
        with user_code("loading a workaround"):
            names = _run(last)
        if request.as_on_a_card:  # the model may take another branch under torch.compile
            with suppress(InputError), Torch.IS_COMPILING.replaced(True):
                return equality(names)
        return equality(names)
    except InputError as error:
        if fault := error.__cause__ and fault_in(error.__cause__):
            raise fault from None
        return Equality(why_not=str(error).splitlines()[-1], usable=False)


class _Calls:
    """The calls of an op that a forward pass made, and how its rewrite fared on them."""

    def __init__(self) -> None:
        self.made = 0
        self.comparisons: list[Comparison] = []
        self.shapes: set[tuple[int, ...]] = set()
        self.sources: set[str] = set()
        self.viewed: list[tuple[Any, int]] = []  # each operand of which the op gave a view, and its version

    def equality(self) -> Equality:
        if self.made and not self.comparisons:
            return Equality(why_not="it does not take these operands", usable=False)
        if any(tensor._version != version for tensor, version in self.viewed):
            return Equality(why_not="the model writes through this view, which would be a copy", usable=False)
        return replace(
            _equality(self.comparisons),
            shapes=tuple(sorted(self.shapes)),
            sources=tuple(sorted(self.sources)),
        )


@contextmanager
def _comparing_calls(names: dict[str, Any], folder: str) -> Iterator[_Calls]:
    """Has each call of an op on the CPU made both ways. The model goes on with the original's result.

    `names` are those of a rewrite. If it computes in another dtype, that one's rounding is allowed for too.
    """
    op, rewrite, used = names["OP"], names["rewrite"], getattr(torch, names.get("USED", "float64"))
    calls, original = _Calls(), torch.library.get_kernel(op, "AutogradCPU")
    within: list[bool] = []

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        expected = call_for_model(original.call_boxed, keys, *args, **kwargs)
        if len(within) > _DEEPEST:
            raise_for_model(RecursionError("it calls the op that it replaces"))
        within.append(True)
        try:
            # A rewrite may call the op, and then meets itself here as it would on the device.
            found = call_for_model(rewrite, op, *args, **kwargs)
        finally:
            within.pop()
        if within:
            return expected if found is NotImplemented else found
        calls.made += 1
        if found is not NotImplemented:
            calls.comparisons.append(_compare_call(tree_leaves(expected), tree_leaves(found), used))
            operands = [tuple(one.shape) for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
            calls.shapes.update(operands[:1])
            stack = frames_from(sys._getframe())
            calls.sources.update(f"{display(one.f_code.co_filename, folder)}:{one.f_lineno}" for one in stack)
            calls.viewed += [(args[0], args[0]._version)] if op.is_view else []
        return expected

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl(op, kernel, "AutogradCPU", with_keyset=True, allow_override=True)
        yield calls


def _compare_call(expected: list[Any], found: list[Any], used: Any) -> Comparison:
    """Compares the results of one call, which must keep their dtypes."""
    wanted, given = ([str(getattr(one, "dtype", type(one))) for one in side] for side in (expected, found))
    if wanted != given:
        return Comparison("export", False, detail=f"it gives {', '.join(given)}, not {', '.join(wanted)}")
    expected, found = (list(map(torch.as_tensor, side)) for side in (expected, found))
    coarsest = _coarsest([*expected, torch.empty(0, dtype=used)])
    return _compare(expected, found, Tolerance(_OF_A_MODEL.pcc, _OF_AN_OP[coarsest]))


def _compare(expected: list[Any], found: list[Any], tolerance: Tolerance) -> Comparison:
    if len(expected) != len(found):
        return Comparison("export", False, detail=f"it gives {len(found)} tensors, not {len(expected)}")
    arrays = (list(map(_array, side)) for side in (expected, found))
    return compare("export", next(arrays), next(arrays), tolerance, coarsest=_coarsest([*expected, *found]))


def _coarsest(tensors: list[Any]) -> int:
    """Returns the size in bytes of the smallest float among them."""
    floats = [one for one in tensors if one.is_floating_point() or one.is_complex()]
    return min((one.real.element_size() for one in floats), default=8)


def _array(tensor: Any) -> Any:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def _equality(comparisons: list[Comparison]) -> Equality:
    """Returns the worst of the comparisons."""
    if not comparisons:
        return Equality(why_not="the forward pass on the CPU gave nothing to compare")
    return Equality(max(comparisons, key=lambda one: (not one.passed, one.max_error or 0)))
