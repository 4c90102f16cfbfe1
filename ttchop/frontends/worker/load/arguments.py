"""Shares the values of `--arg` among the functions that make a model and its inputs. It needs no torch."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any

import msgspec

from ttchop.errors import InputError
from ttchop.frontends.worker.load.user_file import name_of
from ttchop.records.arguments import value_of

Function = Callable[..., Any]

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Arguments:
    """The texts of `--arg`. Each function gets those that its signature names.

    `defaults` has values for those that are not given.
    """

    def __init__(self, texts: Mapping[str, str], defaults: Mapping[str, Any] | None = None) -> None:
        self._texts = dict(texts)
        self._defaults = defaults or {}
        self._offered: dict[str, None] = {}  # the parameters' names so far, in order

    def text(self, name: str) -> str | None:
        """Takes one argument as it was typed."""
        self._offered[name] = None
        return self._texts.get(name)

    def is_offered(self, name: str) -> bool:
        """Returns whether a function so far has a parameter of this name."""
        return name in self._offered

    def integer(self, name: str) -> int | None:
        """Takes one argument that must be a whole number."""
        text = self.text(name)
        return None if text is None else int(_typed(text, Parameter(name, _BY_NAME[0], annotation=int)))

    def bind(self, function: Function, /, **fixed: Any) -> "partial[Any]":
        """Returns a function with the arguments that it names. No `--arg` can set those in `fixed`."""
        given = {}
        for name, parameter in _parameters(function).items():
            if parameter.kind not in _BY_NAME:
                continue
            if name in fixed:
                given[name] = fixed[name]
                continue
            self._offered[name] = None
            if name in self._texts:
                given[name] = _typed(self._texts[name], parameter)
            elif name in self._defaults:
                given[name] = self._defaults[name]
            elif parameter.default is Parameter.empty:
                raise InputError(f"{name_of(function)} needs a value for {name}: give --arg {name}=VALUE")
        return partial(function, **given)

    def bind_all(self, *functions: Function) -> "list[partial[Any]]":
        """Binds several functions. An argument that none of them names goes to each that has `**kwargs`."""
        bound = [self.bind(function) for function in functions]
        rest = {name: value_of(text) for name, text in self._texts.items() if name not in self._offered}
        for one in bound:
            if any(part.kind is Parameter.VAR_KEYWORD for part in _parameters(one.func).values()):
                one.keywords.update(rest)
                self._offered |= dict.fromkeys(rest)
        return bound

    def check_all_taken(self, by: str) -> None:
        """Raises InputError for an argument that no function has taken. `by` names the functions."""
        for name in self._texts:
            if name not in self._offered:
                offered = f"These are: {', '.join(self._offered)}." if self._offered else "There are none."
                raise InputError(f"--arg {name} is not among the arguments of {by}. {offered}")


def _parameters(function: Function) -> Mapping[str, Parameter]:
    for evaluated in (True, False):  # an annotation may name what only a type checker imports
        with suppress(Exception):
            return inspect.signature(function, eval_str=evaluated).parameters
    return {}  # native code need not have a signature


def _typed(text: str, parameter: Parameter) -> Any:
    """Returns an argument's value, in the type of its parameter's annotation if there is one."""
    value, kind = value_of(text), parameter.annotation
    if kind is Parameter.empty or isinstance(kind, str):
        return text if isinstance(parameter.default, str) and not isinstance(value, str) else value
    for candidate in (value, text):
        try:
            return msgspec.convert(candidate, kind, dec_hook=lambda made, given: made(given))
        except msgspec.ValidationError:
            continue
        except TypeError:  # msgspec cannot check this annotation
            return value
    raise InputError(
        f"--arg {parameter.name} must be of the type {inspect.formatannotation(kind)}, not {text}"
    )
