"""ttchop.toml: a suite of models with their options and known failures."""

import codecs
import os
import re
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from ttchop.errors import InputError
from ttchop.records.kinds import Kind
from ttchop.records.options import PATH_OPTIONS, KnownFailure, ModelSpec, Options, range_problem

_TOP_KEYS = ("remote_cache", "remote_read_only", "budget", "dir", "defaults", "models")
_MODEL_KEYS = ("model", "inputs", "ir", "known")
_OPTION_TYPES = {name: field.__origin__ for name, field in Options.__annotations__.items()}
_FAILING_KINDS = tuple(kind for kind in get_args(Kind) if kind not in ("inconclusive", "isolated_only"))
# A model's folder lies beside the suite's own files, so it may not be named like one.
_NAME = r"(?!.*\.(?i:json|md|html|xml|csv)$)[A-Za-z0-9_][A-Za-z0-9._+-]{0,99}(?<!\.)"

Table = dict[str, Any]


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """Every path in it is absolute."""

    path: Path
    models: tuple[ModelSpec, ...]
    remote_cache: str | None = None
    remote_read_only: bool = False
    budget: float | None = None  # seconds
    dir: Path | None = None


class _Mistake(Exception):
    """A key and what is wrong with it."""


def load_config(path: Path) -> Config:
    """Read and check a ttchop.toml. Model files need not exist: a missing one fails that model alone."""
    try:
        text = _text(path.read_bytes())
        return _config(tomllib.loads(text), Path(os.path.abspath(path)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_culprit(text, str(error))}") from None
    except _Mistake as mistake:
        raise InputError(f"{path}: {mistake}") from None


def _text(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def _culprit(text: str, error: str) -> str:
    """The character that the parser stopped at, which may be one that an editor does not show."""
    place = re.search(r"at line (\d+), column (\d+)", error)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return f", at {found!r}" if found else ""


def _config(top: Table, path: Path) -> Config:
    _check_keys(top, _TOP_KEYS, "")
    base = path.parent
    shared = _typed(top.get("defaults", {}), Table, "defaults")
    _check_keys(shared, _OPTION_TYPES, "defaults.")
    defaults = _options(shared, base, "defaults.")
    tables = _typed(top.get("models", {}), Table, "models")
    folders: dict[str, str] = {}
    for name in tables:
        if folders.setdefault(name.lower(), name) != name:
            raise _Mistake(f"models.{name} and models.{folders[name.lower()]} differ only in case")
    remote = _typed(top.get("remote_cache"), str | None, "remote_cache")
    folder = _typed(top.get("dir"), str | None, "dir")
    models = tuple(_model(name, table, defaults, base) for name, table in tables.items())
    if not models:
        raise _Mistake('it lists no models: add a table [models.NAME] with model = "file.py"')
    return Config(
        path=path,
        models=models,
        remote_cache=remote if remote is None or "://" in remote else _path(remote, base, "remote_cache"),
        remote_read_only=_typed(top.get("remote_read_only", False), bool, "remote_read_only"),
        budget=_typed(top.get("budget"), float | None, "budget"),
        dir=None if folder is None else Path(_path(folder, base, "dir")),
    )


def _model(name: str, value: object, defaults: Table, base: Path) -> ModelSpec:
    where = f"models.{name}"
    if not re.fullmatch(_NAME, name):
        raise _Mistake(
            f"{name!r} cannot name a model, as it also names a folder: use letters, digits and . _ + -, "
            "with no dot at either end and no file extension"
        )
    table = _typed(value, Table, where)
    for key, inner in table.items():
        if key not in ("compile_options", "known") and isinstance(inner, dict) and "model" in inner:
            raise _Mistake(f'{where}.{key}: a name with a dot needs quotes, as in [models."{name}.{key}"]')
    _check_keys(table, (*_MODEL_KEYS, *_OPTION_TYPES), f"{where}.")
    if ("model" in table) == ("ir" in table):
        raise _Mistake(f"{where} needs either model or ir, and not both")
    own = _options(table, base, f"{where}.")
    merged = defaults.get("compile_options", {}) | own.get("compile_options", {})
    options = Options(**(defaults | own | {"compile_options": merged}))
    entries = table.get("known", [])
    entries = _typed([entries] if isinstance(entries, dict) else entries, list[Table], f"{where}.known")
    known = tuple(_known(entry, f"{where}.known[{number}]") for number, entry in enumerate(entries))
    if "ir" in table:
        ir = _paths(table["ir"], base, f"{where}.ir")
        if "inputs" in table or not ir:
            raise _Mistake(f"{where}: ir takes one or more files or folders, and no inputs")
        return ModelSpec(name=name, ir=ir, options=options, known=known)
    model = _function(table["model"], "load_model", base, f"{where}.model")
    inputs = _function(table.get("inputs", model.rpartition("::")[0]), "get_inputs", base, f"{where}.inputs")
    return ModelSpec(name=name, model=model, inputs=inputs, options=options, known=known)


def _options(table: Table, base: Path, prefix: str) -> Table:
    options: Table = {}
    for key, value in table.items():
        where = prefix + key
        if key == "compile_options":
            options[key] = _compile_options(value, where)
        elif key == "depends":
            options[key] = _paths(value, base, where)
        elif key in PATH_OPTIONS:
            options[key] = _path(value, base, where)
        elif key in _OPTION_TYPES:
            options[key] = _typed(value, _OPTION_TYPES[key], where)
    return options


def _compile_options(value: object, where: str) -> dict[str, str]:
    """The plugin takes strings, but people write numbers and booleans bare."""
    texts = {}
    for key, item in _typed(value, Table, where).items():
        item = _typed(item, str | bool | int | float, f"{where}.{key}")
        texts[key] = str(item).lower() if isinstance(item, bool) else str(item)
    return texts


def _known(table: Table, where: str) -> KnownFailure:
    _check_keys(table, KnownFailure.__struct_fields__, f"{where}.")
    if "ticket" not in table:
        raise _Mistake(f"{where} needs a ticket: the link to where the failure is tracked")
    for key, value in table.items():
        if not _typed(value, str, f"{where}.{key}").strip():
            raise _Mistake(f"{where}.{key} is empty")
    if "kind" in table:
        _check_choice(table["kind"], _FAILING_KINDS, f"{where}.kind")
    return KnownFailure(**table)


def _function(value: object, default: str, base: Path, where: str) -> str:
    text = _typed(value, str, where)
    file, name = text.rsplit("::", 1) if "::" in text else (text, default)
    if not name.isidentifier():
        raise _Mistake(f'{where} must be "file.py" or "file.py::function", not {text!r}')
    return f"{_path(file, base, where)}::{name}"


def _paths(value: object, base: Path, where: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else _typed(value, list[str], where)
    return tuple(_path(item, base, where) for item in items)


def _path(value: object, base: Path, where: str) -> str:
    text: str = _typed(value, str, where)
    if not text.strip() or not text.isprintable():
        raise _Mistake(f"{where} must be a path, not {text!r}")
    return os.path.abspath(base / os.path.expanduser(text))


def _typed(value: object, kind: Any, where: str) -> Any:
    for part in (kind, *get_args(kind)):
        if get_origin(part) is Literal:
            _check_choice(value, get_args(part), where)
    try:
        result = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        expected = str(error).replace(" | null", "").replace("`object`", "a table").replace("`", "")
        raise _Mistake(f"{where}: {expected[0].lower()}{expected[1:]}") from None
    is_setting = isinstance(result, int | float) and "compile_options." not in where
    if is_setting and (problem := range_problem(where.rpartition(".")[2], result)):
        raise _Mistake(f"{where} {problem}")
    return result


def _check_choice(value: object, choices: Collection[str], where: str) -> None:
    if value not in choices:
        near = get_close_matches(str(value).lower(), list(choices), n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise _Mistake(f"{where} cannot be {value!r}.{hint} It takes {', '.join(choices)}.")


def _check_keys(table: Table, valid: Collection[str], prefix: str) -> None:
    for key in table:
        if key in valid:
            continue
        if key in _TOP_KEYS and key not in ("models", "defaults"):
            hint = "It belongs at the top of the file, before any table."
        elif key in _OPTION_TYPES:
            hint = "It belongs in [defaults], or in [models.NAME] before that model's known failures."
        elif key in _MODEL_KEYS and (prefix or key != "model"):
            hint = "It belongs in [models.NAME]."
        else:
            hint = (
                f"The nearest valid key is {get_close_matches(key.lower(), list(valid), n=1, cutoff=0)[0]}."
            )
        raise _Mistake(f"unknown key {prefix}{key}. {hint}")
