"""Finds out whether a model's data can have got into its programs or its errors (records/vetted.py).

A value that has left its tensor is a Python number like any other, and cannot be followed. So one such read,
in the load or in the forward pass, puts all of the model's constants in doubt. A truth value only chooses a
branch, and does not count.
"""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.blame import call_for_model, causes_of
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.patches import ValueRead
from ttchop.privacy.constants import is_common
from ttchop.records.arguments import value_of
from ttchop.records.vetted import Vetted, vetted

_LARGEST_SIZE = 2**17  # a whole number in --arg counts as a size up to here
_MAX_DEPTH = 6


class Vetting:
    """Watches a load and a forward pass for values that are read out of tensors."""

    def __init__(self) -> None:
        self._read = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the reads that are made meanwhile. Dynamo must not run within it."""
        with ExitStack() as stack:
            for name in ValueRead:
                stack.enter_context(name.replaced(self._noting(name.get())))
            yield

    def _noting(self, read: Any) -> Any:
        def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if owner(sys._getframe(1).f_code.co_filename) != "ttchop":
                with torch._C.DisableTorchFunction():
                    self._read |= tensor.dtype != torch.bool
            return call_for_model(read, tensor, *args, **kwargs)

        return method

    def result(self, loaded: ModelAndInputs, args: Mapping[str, str], reads_variables: bool) -> Vetted:
        """Returns what is vetted for a model that was given these inputs, and `args` by --arg."""
        inputs = list(_leaves((loaded.args, loaded.kwargs)))
        given = list(_leaves([value_of(text) for text in args.values()]))
        no_sizes = [one for one in given if not (isinstance(one, int) and abs(one) <= _LARGEST_SIZE)]
        numbers = any(map(_is_number, [*inputs, *no_sizes]))
        text = any(isinstance(one, str | bytes) for one in (*inputs, *given))
        return vetted(numbers=not (self._read or numbers), errors=not (text or reads_variables))


def raised_by_user(error: BaseException) -> bool:
    """Returns whether an error, or one that led to it, began in the user's code, and may say anything."""
    stacks = ([frame for frame, _ in traceback.walk_tb(cause.__traceback__)] for cause in causes_of(error))
    return any(owner(stack[-1].f_code.co_filename) == "user" for stack in stacks if stack)


def _is_number(value: object) -> bool:
    """Returns whether a value is a number that says something, or an array of numpy's."""
    if isinstance(value, int | float):
        return not is_common(value)
    return isinstance(value, complex) or type(value).__module__ == "numpy"


def _leaves(value: object, depth: int = 0) -> Iterator[object]:
    """Yields what is in containers, and in the attributes of the user's own objects."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dict__") and _is_users(type(value)) and not isinstance(value, torch.Tensor):
        value = list(vars(value).values())
    if not isinstance(value, tuple | list | set | frozenset):
        yield value
    elif depth < _MAX_DEPTH:
        for item in value:
            yield from _leaves(item, depth + 1)


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or owner(file) == "user"
