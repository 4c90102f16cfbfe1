"""What a user names, as a spec with absolute paths and checked options."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import msgspec

from ttchop.errors import InputError
from ttchop.records.options import PATH_OPTIONS, ModelSpec, Options, range_problem


def model_spec(model: str, inputs: str | None = None) -> ModelSpec:
    """Each is file.py or file.py::function. The inputs default to get_inputs beside the model."""
    model = _function(model, "load_model")
    return ModelSpec(model=model, inputs=_function(inputs or model.rpartition("::")[0], "get_inputs"))


def _function(given: str, default: str) -> str:
    file, name = given.rsplit("::", 1) if "::" in given else (given, default)
    if not file or not name.isidentifier():
        raise InputError(f"{given!r} names no function: write file.py or file.py::function")
    return f"{_absolute(file)}::{name}"


def _absolute(path: "str | os.PathLike[str]") -> str:
    return os.path.abspath(os.path.expanduser(path))


def with_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """Compile options and declared files add to those there are. Any other field is replaced."""
    fields = msgspec.structs.asdict(options)
    for name, value in changes.items():
        if name not in fields:
            nearest = get_close_matches(name, list(fields), n=1, cutoff=0)[0]
            raise InputError(f"there is no option {name}. The nearest is {nearest}.")
        if isinstance(value, int | float) and (problem := range_problem(name, value)):
            raise InputError(f"--{name.replace('_', '-')} {problem}")
        if name == "compile_options":
            value = options.compile_options | dict(value)
        elif name == "depends":
            paths = [value] if isinstance(value, str | os.PathLike) else value
            value = (*options.depends, *map(_absolute, paths))
        elif name in PATH_OPTIONS and value is not None:
            value = _absolute(value)
        fields[name] = value
    try:
        return msgspec.convert(fields, Options)
    except msgspec.ValidationError as error:
        raise InputError(f"bad option: {error}") from None
