"""Reads and checks ttchop.toml, which lists a suite of models with their options and known failures.

Every build imports this file, and many have no ttchop.toml, so tomllib is imported only to read one.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from ttchop.config.specs import (
    absolute_path,
    literal_texts,
    model_spec,
    split_function,
    with_options,
)
from ttchop.errors import InputError
from ttchop.records.kinds import FAILING_KINDS
from ttchop.records.options import (
    CONFIG_FILE,
    OPTION_TYPES,
    OPTIONS,
    POSITIVE,
    KnownFailure,
    ModelSpec,
    Options,
    takes_list,
    takes_pairs,
)
from ttchop.text import decode, nearest

_TOP_KEYS = ("remote_cache", "remote_read_only", "budget", "dir", "defaults", "models")
_MODEL_KEYS = ("model", "inputs", "ir", "known")
_TABLE_KEYS = ("known", *filter(takes_pairs, OPTIONS))  # those of a model whose value can be a table
# A model's folder lies beside the suite's own files, so it may not be named like one.
_MODEL_NAME = r"(?!.*\.(?i:json|md|html|xml|csv)$)[A-Za-z0-9_][A-Za-z0-9._+-]{0,99}(?<!\.)"

Table = dict[str, Any]


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a ttchop.toml, with every path made absolute."""

    path: Path
    models: tuple[ModelSpec, ...]
    remote_cache: str | None = None
    remote_read_only: bool = False
    budget: float | None = None  # seconds
    dir: Path | None = None


class _KeyMistake(Exception):
    """Names a key and says what is wrong with it. `load_config` adds the file's name."""


def config_here() -> Config | None:
    """Returns the working folder's ttchop.toml, or None if it has none."""
    return load_config(Path(CONFIG_FILE)) if os.path.isfile(CONFIG_FILE) else None


def load_config(path: Path) -> Config:
    """Reads and checks a ttchop.toml. Model files need not exist: a missing one fails that model alone."""
    import tomllib

    try:
        text = decode(path.read_bytes())
        return _config(tomllib.loads(text), Path(os.path.abspath(path)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}{_character_at_error(text, str(error))}"
        ) from None
    except (_KeyMistake, InputError) as mistake:
        raise InputError(f"{path}: {mistake}") from None


def _character_at_error(text: str, error: str) -> str:
    """Quotes the character that the parser stopped at, as it may be one that an editor does not show."""
    place = re.search(r"at line (\d+), column (\d+)", error)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return f", at {found!r}" if found else ""


# Below, `where` is a value's dotted key, for messages, and `base` is the folder that paths start at.


def _config(top: Table, path: Path) -> Config:
    _check_keys(top, _TOP_KEYS, "")
    base = path.parent
    defaults_table = _typed(top.get("defaults", {}), Table, "defaults")
    _check_keys(defaults_table, OPTIONS, "defaults.")
    defaults = with_options(Options(), _option_changes(defaults_table, base, "defaults"))
    tables = _typed(top.get("models", {}), Table, "models")
    folders: dict[str, str] = {}
    for name in tables:
        if folders.setdefault(name.lower(), name) != name:
            raise _KeyMistake(f"models.{name} and models.{folders[name.lower()]} differ only in case")
    remote = _typed(top.get("remote_cache"), str | None, "remote_cache")
    folder = _typed(top.get("dir"), str | None, "dir")
    models = tuple(_model(name, table, defaults, base) for name, table in tables.items())
    if not models:
        raise _KeyMistake('it lists no models: add a table [models.NAME] with model = "file.py"')
    budget = _typed(top.get("budget"), float | None, "budget")
    if budget is not None and (problem := POSITIVE.problem(budget)):
        raise _KeyMistake(f"budget {problem}")
    return Config(
        path=path,
        models=models,
        remote_cache=remote if remote is None or "://" in remote else _path(remote, base, "remote_cache"),
        remote_read_only=_typed(top.get("remote_read_only", False), bool, "remote_read_only"),
        budget=budget,
        dir=None if folder is None else Path(_path(folder, base, "dir")),
    )


def _model(name: str, value: object, defaults: Options, base: Path) -> ModelSpec:
    where = f"models.{name}"
    if not re.fullmatch(_MODEL_NAME, name):
        raise _KeyMistake(
            f"{name!r} cannot name a model, as it also names a folder: use letters, digits and . _ + -, "
            "with no dot at either end and no file extension"
        )
    table = _typed(value, Table, where)
    for key, inner in table.items():
        if key not in _TABLE_KEYS and isinstance(inner, dict) and "model" in inner:
            raise _KeyMistake(f'{where}.{key}: a name with a dot needs quotes, as in [models."{name}.{key}"]')
    _check_keys(table, (*_MODEL_KEYS, *OPTIONS), f"{where}.")
    if ("model" in table) == ("ir" in table):
        raise _KeyMistake(f"{where} needs either model or ir, and not both")
    options = with_options(defaults, _option_changes(table, base, where))
    entries = table.get("known", [])
    entries = _typed([entries] if isinstance(entries, dict) else entries, list[Table], f"{where}.known")
    known = tuple(_known_failure(entry, f"{where}.known[{number}]") for number, entry in enumerate(entries))
    if "ir" in table:
        ir = _paths(table["ir"], base, f"{where}.ir")
        if "inputs" in table or not ir:
            raise _KeyMistake(f"{where}: ir takes one or more files or folders, and no inputs")
        return ModelSpec(name=name, ir=ir, options=options, known=known)
    model = _function(table["model"], base, f"{where}.model")
    inputs = _function(table["inputs"], base, f"{where}.inputs") if "inputs" in table else None
    return msgspec.structs.replace(model_spec(model, inputs, base), name=name, options=options, known=known)


def _option_changes(table: Table, base: Path, where: str) -> Table:
    """Returns the options that a table sets, in the form that `with_options` takes."""
    return {
        key: _option(key, value, base, f"{where}.{key}") for key, value in table.items() if key in OPTIONS
    }


def _option(name: str, value: object, base: Path, where: str) -> object:
    """Returns the value of one option, checked against its declaration."""
    option = OPTIONS[name]
    if option.literals:
        return literal_texts(_typed(value, Table, where), where)
    if takes_pairs(name):
        return _pairs(value, where)
    if takes_list(name):
        return _paths(value, base, where) if option.path else _strings(value, where)
    if option.path:
        return _path(value, base, where)
    value = _typed(value, OPTION_TYPES[name], where)
    if problem := option.problem(value):
        raise _KeyMistake(f"{where} {problem}")
    return value


def _pairs(value: object, where: str) -> dict[str, str]:
    """Returns a table with its values as strings, since people write numbers and booleans without quotes."""
    texts = {}
    for key, item in _typed(value, Table, where).items():
        item = _typed(item, str | bool | int | float, f"{where}.{key}")
        texts[key] = str(item).lower() if isinstance(item, bool) else str(item)
    return texts


def _known_failure(table: Table, where: str) -> KnownFailure:
    _check_keys(table, KnownFailure.__struct_fields__, f"{where}.")
    if "ticket" not in table:
        raise _KeyMistake(f"{where} needs a ticket: the link to where the failure is tracked")
    for key, value in table.items():
        if not _typed(value, str, f"{where}.{key}").strip():
            raise _KeyMistake(f"{where}.{key} is empty")
    if "kind" in table:
        _check_choice(table["kind"], FAILING_KINDS, f"{where}.kind")
    return KnownFailure(**table)


def _function(value: object, base: Path, where: str) -> str:
    """Returns the text of a file.py or file.py::function, once it is known that `model_spec` takes it."""
    text: str = _typed(value, str, where)
    try:
        file, _ = split_function(text)
    except InputError:
        raise _KeyMistake(f'{where} must be "file.py" or "file.py::function", not {text!r}') from None
    _path(file, base, where)
    return text


def _strings(value: object, where: str) -> list[str]:
    """Returns a list of strings, for which one string can stand."""
    return [value] if isinstance(value, str) else _typed(value, list[str], where)


def _paths(value: object, base: Path, where: str) -> tuple[str, ...]:
    return tuple(_path(item, base, where) for item in _strings(value, where))


def _path(value: object, base: Path, where: str) -> str:
    text: str = _typed(value, str, where)
    if not text.strip() or not text.isprintable():
        raise _KeyMistake(f"{where} must be a path, not {text!r}")
    return absolute_path(text, base)


def _typed(value: object, kind: Any, where: str) -> Any:
    """Returns a value as the type `kind`, or says in TOML's words what was expected."""
    for part in (kind, *get_args(kind)):
        if get_origin(part) is Literal:
            _check_choice(value, get_args(part), where)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        expected = str(error).replace(" | null", "").replace("`object`", "a table").replace("`", "")
        raise _KeyMistake(f"{where}: {expected[0].lower()}{expected[1:]}") from None


def _check_choice(value: object, choices: Collection[str], where: str) -> None:
    if value not in choices:
        near = nearest(str(value).lower(), choices, cutoff=0.6)
        hint = f" Did you mean {near}?" if near else ""
        raise _KeyMistake(f"{where} cannot be {value!r}.{hint} It takes {', '.join(choices)}.")


def _check_keys(table: Table, valid: Collection[str], prefix: str) -> None:
    """Refuses an unknown key, and says where it belongs or which key was likely meant."""
    for key in table:
        if key in valid:
            continue
        if key in _TOP_KEYS and key not in ("models", "defaults"):
            hint = "It belongs at the top of the file, before any table."
        elif key in OPTIONS:
            hint = "It belongs in [defaults], or in [models.NAME] before that model's known failures."
        elif key in _MODEL_KEYS and (prefix or key != "model"):
            hint = "It belongs in [models.NAME]."
        else:
            hint = f"The nearest valid key is {nearest(key.lower(), valid)}."
        raise _KeyMistake(f"unknown key {prefix}{key}. {hint}")
