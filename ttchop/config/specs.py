"""Turns the models and options that a user names into specs, with absolute paths and checked values.

Flags, ttchop.toml and the API all come through here, so they read a name and merge options alike.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ttchop.errors import InputError
from ttchop.records.options import OPTIONS, ModelSpec, Options, flag_of, takes_list, takes_pairs

_Path = str | os.PathLike[str]


def model_spec(model: str, inputs: str | None = None, base: _Path = "") -> ModelSpec:
    """Returns the spec of a model and its inputs, each given as file.py or file.py::function.

    The inputs default to get_inputs in the model's file. Relative paths start at `base`.
    """
    model_file, load_model = split_function(model)
    inputs_file, get_inputs = split_function(inputs) if inputs else (model_file, None)
    return ModelSpec(
        model=f"{absolute_path(model_file, base)}::{load_model or 'load_model'}",
        inputs=f"{absolute_path(inputs_file, base)}::{get_inputs or 'get_inputs'}",
    )


def split_function(text: str) -> tuple[str, str | None]:
    """Returns the two parts of file.py::function. A file alone has None for its function."""
    file, function = text.rsplit("::", 1) if "::" in text else (text, None)
    if not file or not (function is None or function.isidentifier()):
        raise InputError(f"{text!r} names no function: write file.py or file.py::function")
    return file, function


def absolute_path(path: _Path, base: _Path = "") -> str:
    """Expands ~ in a path, and makes it absolute from `base`, which is by default the working folder."""
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def with_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """Returns `options` with `changes` on top. Raises InputError for an unknown name or a bad value.

    An option that takes a list or pairs adds to what is there, so that a later setting cannot hide a
    dependency. Any other option is replaced.
    """
    fields = msgspec.structs.asdict(options)
    for name, value in changes.items():
        if name not in OPTIONS:
            raise InputError(f"there is no option {name}. The nearest is {nearest(name, OPTIONS)}.")
        if problem := OPTIONS[name].problem(value):
            raise InputError(f"{flag_of(name)} {problem}")
        fields[name] = _merged(name, fields[name], value)
    try:
        return msgspec.convert(fields, Options)
    except msgspec.ValidationError as error:
        raise InputError(f"bad option: {error}") from None


def _merged(name: str, old: Any, new: Any) -> Any:
    """Returns the value of an option that was `old` and is given again as `new`."""
    is_path = OPTIONS[name].path
    if takes_pairs(name):
        return old | dict(new)
    if takes_list(name):
        items = [new] if isinstance(new, str | os.PathLike) else new
        return tuple(dict.fromkeys([*old, *map(absolute_path, items)])) if is_path else (*old, *items)
    return absolute_path(new) if is_path and new is not None else new


def nearest(word: str, choices: Iterable[str], cutoff: float = 0) -> str | None:
    """Returns the choice that is most like a mistyped word, or None if none is as alike as `cutoff`."""
    from difflib import get_close_matches  # only a mistake needs it

    return next(iter(get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)
