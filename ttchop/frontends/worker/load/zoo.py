"""Recognises a loader of tt-forge-models, and imports it as tt-xla's runner does. It needs no torch."""

import importlib.util
import os
import symtable
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from ttchop.frontends.worker.load.user_file import import_file

LOADER_CLASS = "ModelLoader"
ZOO_PACKAGES = _PACKAGE, _OUTER_PACKAGE = "tt_forge_models", "third_party"


def is_loader(path: str) -> bool:
    """Returns whether a file has a ModelLoader, and is not a model's file with its own functions."""
    names = _top_level_names(Path(path))
    if LOADER_CLASS not in names:
        return False
    # Some of the zoo's loaders have a helper that is called load_model.
    return "load_model" not in names or ("get_inputs" not in names and _checkout_of(path) is not None)


def is_in_zoo(path: str) -> bool:
    """Returns whether a file is a loader in a checkout, and so is not imported as a script would be."""
    return is_loader(path) and _checkout_of(path) is not None


def _checkout_of(path: str) -> Path | None:
    """Returns the checkout that holds a file: the nearest folder above it whose base.py has ForgeModel."""
    above = Path(path).parents
    return next((folder for folder in above if "ForgeModel" in _top_level_names(folder / "base.py")), None)


def import_loader(path: str) -> ModuleType:
    """Imports a loader. Its checkout becomes both tt_forge_models and third_party.tt_forge_models."""
    checkout = _checkout_of(path)
    if checkout is None:
        return import_file(path)
    sys.path.append(str(checkout))  # last, as its folders have the names of libraries, such as whisper
    outer = _add_package(_OUTER_PACKAGE, checkout / _OUTER_PACKAGE)
    vars(outer)[_PACKAGE] = _add_package(f"{_OUTER_PACKAGE}.{_PACKAGE}", checkout)
    _add_package(_PACKAGE, checkout)
    # The packages around a loader are not imported first, as they import its siblings and what those need.
    # So it gets another name: if it imports one of them itself, that one imports the loader anew.
    name = ".".join([_PACKAGE, *Path(path).relative_to(checkout).with_suffix("").parts]) + "_"
    return _run(importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path)))


def _top_level_names(file: Path) -> set[str]:
    with suppress(OSError, SyntaxError, ValueError):  # the import reports these
        source = importlib.util.decode_source(file.read_bytes())
        symbols = symtable.symtable(source, file.name, "exec").get_symbols()
        return {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}
    return set()


def _add_package(name: str, folder: Path) -> ModuleType:
    """Imports a folder as the package `name`, whatever the folder is called."""
    if os.path.isfile(first := folder / "__init__.py"):
        return _run(importlib.util.spec_from_file_location(name, first))
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    return _run(spec)


def _run(spec: ModuleSpec | None) -> ModuleType:
    assert spec
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    assert spec.loader
    spec.loader.exec_module(module)
    return module
