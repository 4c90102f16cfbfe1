"""Digests of ttchop's own code. They enter the keys, so a changed step never reuses its old results.

A step's digest covers the modules that it names and all that these import, at the top or inside a function.
It is made from syntax trees, so comments, docstrings and layout do not count. Nor do the release's number,
the help of an option and the store, which shape no result. A module that is loaded by its name, as a worker
is, cannot be followed: the caller names it.
"""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import ttchop_cache
from ttchop_cache import Store, digest, key_of

if TYPE_CHECKING:
    import ast

PACKAGE = os.path.dirname(os.path.abspath(__file__))
_PACKAGES = (PACKAGE, os.path.dirname(os.path.abspath(ttchop_cache.__file__)))
_OPTIONS = "ttchop.records.options"


class _Parsed(NamedTuple):
    """What one module's syntax tree gives: its digest, and the names that it may import."""

    digest: str
    imports: frozenset[str]


def code_digest(modules: Iterable[str], store: Store | None = None) -> str:
    """Returns a digest of these modules or packages, and of every module of ours that they import.

    Parsing takes longer than a whole build with no change, so `store` remembers the answer.
    """
    names = sorted(modules)
    key = key_of({"code of": " ".join(names), "files": files_digest()})
    if store and (known := store.get("file", key, share=False)):
        return known.decode()
    found = key_of({name: _parse(name).digest for name in covered_modules(names) if _shapes_results(name)})
    if store:
        store.put("file", key, found.encode(), share=False)
    return found


def _shapes_results(module: str) -> bool:
    return module.partition(".")[0] != ttchop_cache.__name__


def covered_modules(modules: Iterable[str]) -> set[str]:
    """Returns the modules that `code_digest` covers. A package stands for every module under it."""
    waiting = []
    for name in modules:
        if name not in _modules():
            raise LookupError(f"{name} is not a module of ttchop")
        waiting += [other for other in _modules() if other == name or other.startswith(f"{name}.")]
    covered = set()
    while waiting:
        name = waiting.pop()
        if name in _modules() and name not in covered:
            covered.add(name)
            waiting += [name.rpartition(".")[0], *_parse(name).imports]
    return covered


@cache
def files_digest() -> str:
    """Returns a digest of the bytes of all of ttchop's files, templates included."""
    return key_of({path: digest(content) for path, content in _files().items()})


@cache
def _files() -> dict[str, bytes]:
    """Reads our files, by paths like ttchop/api.py. They are read once, so all digests see one version."""
    found = {}
    for package in _PACKAGES:
        for folder, folders, names in os.walk(package):
            folders[:] = [name for name in folders if name != "__pycache__"]
            inside = os.path.basename(package) + folder.removeprefix(package)
            for name in names:
                if not name.startswith("."):  # an editor's lock or swap file
                    with open(f"{folder}/{name}", "rb", buffering=0) as file:
                        found[f"{inside}/{name}"] = file.read()
    return found


@cache
def _modules() -> dict[str, str]:
    """Maps each module's name to its path."""
    paths = (path for path in _files() if path.endswith(".py"))
    return {path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in paths}


@cache
def _parse(module: str) -> _Parsed:
    import ast

    path = _modules()[module]
    words: list[str] = []
    imports: set[str] = set()

    # ast.dump differs between Python releases, by fields that are empty here, and they share a cache.
    def visit(node: object) -> None:
        match node:
            case ast.Expr(ast.Constant(str())):  # a docstring
                pass
            case ast.Assign([ast.Name("__version__")], ast.Constant()) if module == "ttchop":
                pass
            case ast.Call(ast.Name("Option"), [shapes, _help, *rest], keywords) if module == _OPTIONS:
                visit([shapes, *rest, *keywords])
            case ast.If(ast.Name("TYPE_CHECKING")):  # its body never runs
                visit(node.orelse)
            case ast.AST():
                if isinstance(node, ast.Import | ast.ImportFrom):
                    imports.update(_imported_names(node, path))
                words.append(type(node).__name__)
                for field in node._fields:
                    if (value := getattr(node, field)) is not None and value != []:
                        words.append(field)
                        visit(value)
                words.append(")")
            case list():
                for item in node:
                    visit(item)
            case _:
                words.append(ascii(node))

    visit(ast.parse(_files()[path], path))
    return _Parsed(digest(" ".join(words).encode()), frozenset(imports))


def _imported_names(statement: "ast.Import | ast.ImportFrom", path: str) -> Iterator[str]:
    """Yields what a statement in the file `path` imports. In `from a import b`, b may be a module too."""
    import ast

    if isinstance(statement, ast.Import):
        yield from (alias.name for alias in statement.names)
        return
    above = path.split("/")[: -statement.level] if statement.level else []
    source = ".".join(filter(None, [*above, statement.module]))
    yield source
    yield from (f"{source}.{alias.name}" for alias in statement.names)
