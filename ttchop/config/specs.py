"""Turns the models and options that a user names into specs, with absolute paths and checked values.

Flags, ttchop.toml and the API all come through here, so they read a name and merge options alike.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from ttchop.errors import InputError
from ttchop.records.arguments import text_of
from ttchop.records.options import (
    HUB_CONFIG,
    HUB_PREFIX,
    OPTIONS,
    ModelSpec,
    Options,
    flag_of,
    takes_list,
    takes_pairs,
)
from ttchop.text import nearest

_Path = str | os.PathLike[str]
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"


def model_spec(model: str, inputs: str | None = None, base: _Path = "") -> ModelSpec:
    """Returns the spec of a model and its inputs, each given as file.py or file.py::function.

    The inputs default to get_inputs in the model's file. Relative paths start at `base`.
    The model may also be hf:ORG/NAME, hf:FOLDER, or a folder that has a config.json.
    """
    if place := _hub_model(model, base):
        return ModelSpec(
            model=HUB_PREFIX + place, inputs=_function(inputs, "get_inputs", base) if inputs else None
        )
    model_file, _ = split_function(model)
    return ModelSpec(
        model=_function(model, "load_model", base),
        inputs=_function(inputs or f"{model_file}::get_inputs", "get_inputs", base),
    )


def _function(text: str, default: str, base: _Path) -> str:
    """Returns file.py or file.py::function as /absolute/file.py::function."""
    file, function = split_function(text)
    return f"{absolute_path(file, base)}::{function or default}"


def is_model_folder(path: _Path) -> bool:
    """Returns whether a path is the folder of a transformers model."""
    return os.path.isfile(os.path.join(path, HUB_CONFIG))


def _hub_model(text: str, base: _Path) -> str | None:
    """Returns the hub's name or the absolute folder of a transformers model, or None if `text` is neither."""
    name = text.removeprefix(HUB_PREFIX)
    folder = absolute_path(name, base)
    if name == text:
        return folder if text and is_model_folder(folder) else None
    if name.startswith((".", "~", os.sep)) or (name and os.path.isdir(folder)):
        return folder
    if not re.fullmatch(_HUB_NAME, name, re.ASCII):
        raise InputError(f"{text!r} names no model: write {HUB_PREFIX}ORG/NAME or {HUB_PREFIX}./FOLDER")
    return name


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


def literal_texts(values: object, where: str) -> dict[str, str]:
    """Returns pairs whose values come from TOML or Python as their flag would hold them."""
    if not isinstance(values, Mapping):
        raise InputError(f"{where} takes names with their values, not a {type(values).__name__}")
    texts = {}
    for key, value in values.items():
        try:
            texts[key] = text_of(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{where}.{key} can hold only text, numbers, booleans, and lists and tables of those"
            ) from None
    return texts


def _merged(name: str, old: Any, new: Any) -> Any:
    """Returns the value of an option that was `old` and is given again as `new`."""
    is_path = OPTIONS[name].path
    if takes_pairs(name):
        return old | dict(new)
    if takes_list(name):
        items = [new] if isinstance(new, str | os.PathLike) else new
        return tuple(dict.fromkeys([*old, *map(absolute_path, items)])) if is_path else (*old, *items)
    return absolute_path(new) if is_path and new is not None else new
