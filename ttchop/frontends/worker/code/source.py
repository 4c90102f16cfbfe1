"""Identifies the user's code by syntax tree, so that comments and layout change no key and lines can move."""

import ast
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from types import CodeType, FrameType
from typing import Any

from ttchop.deps.ownership import display, owner
from ttchop.records.capture import FUNCTION_PART
from ttchop.records.export import Site
from ttchop.records.run import Snippet
from ttchop_cache import digest, digest_file

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CONTEXT_LINES = 3

CodePosition = tuple[CodeType, int]  # code, and the offset of an instruction in it
# The source of one call: its file, its first and last line, and its first and last column.
Span = tuple[str, int | None, int | None, int | None, int | None]


@dataclass(eq=False)
class SourceFunction:
    """A function or lambda in the user's source, or a whole file."""

    name: str  # qualified
    node: ast.AST
    first_line: int  # that of its first decorator, as in a code object
    last_line: int

    @cached_property
    def digest(self) -> str:
        return digest(ast.dump(self.node).encode(errors="backslashreplace"))

    @cached_property
    def nodes(self) -> list[ast.expr | ast.stmt]:
        return [node for node in ast.walk(self.node) if isinstance(node, ast.expr | ast.stmt)]


class SourceFile:
    """A parsed Python file, without its docstrings."""

    def __init__(self, source: bytes) -> None:
        self._tree = ast.parse(source)
        for node in _definitions(self._tree):
            if ast.get_docstring(node, clean=False) is not None:
                del node.body[0]
        self.whole = SourceFunction("<module>", self._tree, 0, source.count(b"\n") + 1)

    @cached_property
    def functions(self) -> list[SourceFunction]:
        return list(_functions(self._tree, ""))

    @cached_property
    def top_level(self) -> str:
        """The digest of all that an import runs: the file without the bodies of its functions."""
        bodies = [(one, one.body) for one in _definitions(self._tree) if isinstance(one, _FUNCTIONS)]
        for node, _ in bodies:
            node.body = []
        text = ast.dump(self._tree)
        for node, body in bodies:
            node.body = body
        return digest(text.encode(errors="backslashreplace"))

    def functions_of(self, code: CodeType) -> list[SourceFunction]:
        """Returns the function that `code` is, or is part of. Lambdas that share a line are all returned."""
        line = code.co_firstlineno
        starting = [one for one in self.functions if one.first_line == line]
        if exact := [one for one in starting if one.name.rpartition(".")[2] == code.co_name]:
            return exact
        around = [one for one in self.functions if one.first_line <= line <= one.last_line]
        # After a graph break dynamo resumes in code that starts at that line, where a lambda may start too.
        resumed = [one for one in around if f"_in_{one.name.rpartition('.')[2]}_at_" in code.co_name]
        return (resumed or around)[-1:] or [self.whole]

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digests of the functions by qualified name. Functions of one name share a digest."""
        named: dict[str, list[str]] = {}
        for function in self.functions:
            named.setdefault(function.name, []).append(function.digest)
        return {name: digest("".join(found).encode()) for name, found in named.items()}


def _definitions(node: ast.AST) -> Iterator[Any]:
    """Yields the file, classes and functions at or below a node. It enters no expression, to be quick."""
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield node
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for child in getattr(node, field, ()):
            yield from _definitions(child)


def _functions(node: ast.AST, prefix: str) -> Iterator[SourceFunction]:
    for child in ast.iter_child_nodes(node):
        inner = prefix
        if isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            inner = f"{prefix}{getattr(child, 'name', '<lambda>')}."
        if isinstance(child, _FUNCTIONS):
            first = min(part.lineno for part in [child, *getattr(child, "decorator_list", [])])
            yield SourceFunction(inner[:-1], child, first, child.end_lineno or first)
        yield from _functions(child, inner)


class Sources:
    """Parses, identifies and quotes the code of one model.

    `loaded` holds the user's files as they were compiled, and is preferred to what is on disk now.
    """

    def __init__(self, folder: str, loaded: Mapping[str, bytes]) -> None:
        self.folder = folder
        self._loaded = loaded
        self.parsed: dict[str, SourceFile | None] = {}
        self._library_digests: dict[str, str] = {}
        self._known: dict[int, tuple[CodeType, list[SourceFunction]]] = {}
        self._names: dict[int, tuple[CodeType, str]] = {}
        self._paths: dict[str, str] = {}  # as shown -> real

    def file(self, path: str) -> SourceFile | None:
        """Returns a parsed file, or None if it cannot be read or parsed."""
        if path not in self.parsed:
            try:
                self.parsed[path] = SourceFile(self._read(path))
            except (OSError, SyntaxError, ValueError):
                self.parsed[path] = None
        return self.parsed[path]

    def functions(self, code: CodeType) -> list[SourceFunction]:
        """Returns the source functions of a code object: none if it is not the user's, or has no file."""
        if id(code) not in self._known:
            file = self.file(code.co_filename) if owner(code.co_filename) == "user" else None
            self._known[id(code)] = code, file.functions_of(code) if file else []
        return self._known[id(code)][1]

    def identify(self, code: CodeType) -> tuple[str, str] | None:
        """Returns a label and a digest for code that ran.

        Returns None for torch, Python and ttchop, which the toolchain's key parts cover.
        """
        path = code.co_filename
        if functions := self.functions(code):
            return FUNCTION_PART + functions[0].name, "".join(function.digest for function in functions)
        if owner(path) not in ("user", "library"):
            return None
        if os.path.isabs(path) and (found := self.library_digest(path)):
            return f"file {display(path, self.folder)}", found
        return "generated code", _code_digest(code)

    def name_of(self, code: CodeType) -> str:
        """Returns what tells a function from all others of its Python module.

        It outlasts an edit to the body, unless the function is a lambda or has no file.
        """
        if id(code) not in self._names:
            path, name = code.co_filename, code.co_qualname
            if code.co_name == "<lambda>" or path.startswith("<"):
                which = _code_digest(code)
            elif owner(path) != "user":
                which = "" if owner(path) == "ttchop" else str(code.co_firstlineno)
            elif (file := self.file(path)) and (found := file.functions_of(code)[0]) is not file.whole:
                which = str([one for one in file.functions if one.name == found.name].index(found))
            else:
                which = _code_digest(code)
            self._names[id(code)] = code, f"{name} {which}"
        return self._names[id(code)][1]

    def as_it_ran(self, code: CodeType) -> str:
        """Returns a digest of the user's code that ran in an import: a function or a file's top level."""
        if (file := self.file(code.co_filename)) is None:
            return _code_digest(code)
        if not code.co_flags & inspect.CO_OPTIMIZED:  # a class in a function is part of that, which ran too
            return file.top_level
        return "".join(file.top_level if one is file.whole else one.digest for one in self.functions(code))

    def library_digest(self, path: str) -> str:
        """Returns the digest of a file's bytes, or "" if it cannot be read."""
        if path not in self._library_digests:
            try:
                self._library_digests[path] = digest_file(path)
            except OSError:
                self._library_digests[path] = ""
        return self._library_digests[path]

    def site(self, position: CodePosition) -> Site:
        """Returns a position in the form that is stored: in the user's code, as a function's syntax node."""
        code, (_, start, end, column, end_column) = position[0], span_of(position)
        line = start or code.co_firstlineno
        shown = display(code.co_filename, self.folder)
        for function in self.functions(code):
            ending = [
                node for node in function.nodes if (node.end_lineno, node.end_col_offset) == (end, end_column)
            ]
            exact = [node for node in ending if (node.lineno, node.col_offset) == (start, column)]
            calls = [node for node in ending if isinstance(node, ast.Call)]
            if found := exact or calls[::-1] or [node for node in function.nodes if node.lineno == line]:
                return Site(shown, line, function.digest, function.name, function.nodes.index(found[0]))
        return Site(shown, line)

    def locate(self, site: Site) -> str:
        """Returns where a site is now, as file:line. Its function may have moved, even to another file."""
        if not site.function:
            return f"{site.file}:{site.line}"
        files = [(display(path, self.folder), path, file) for path, file in self.parsed.items() if file]
        for shown, path, file in sorted(files, key=lambda item: item[0] != site.file):
            for function in (*file.functions, file.whole):
                if function.name == site.name and function.digest == site.function:
                    self._paths[shown] = path
                    return f"{shown}:{_line(function.nodes[site.node])}"
        return f"{site.file}:{site.line}"

    def snippet(self, source: str, roots: tuple[str, ...]) -> Snippet | None:
        """Returns the lines around a file:line, whose file is in the model's folder or under `roots`."""
        shown, _, number = source.rpartition(":")
        for path in [
            self._paths.get(shown, ""),
            *(os.path.join(root, shown) for root in (self.folder, *roots)),
        ]:
            try:
                lines = decode_source(self._read(os.path.normpath(path))).split("\n")
            except (OSError, SyntaxError, ValueError):
                continue
            first = max(1, int(number) - _CONTEXT_LINES)
            return Snippet(first, tuple(lines[first - 1 : int(number) + _CONTEXT_LINES]))
        return None

    def _read(self, path: str) -> bytes:
        if path in self._loaded:
            return self._loaded[path]
        with open(path, "rb") as file:
            return file.read()


def _line(node: ast.expr | ast.stmt) -> int:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.end_lineno or node.lineno  # the method's own line, in a chain of calls
    return node.lineno


def _code_digest(code: CodeType) -> str:
    """Returns what identifies code without its source: its instructions, names and constants."""

    def constant(value: object) -> object:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return _code_digest(value) if isinstance(value, CodeType) else value

    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    return digest(ascii((code.co_code, names, list(map(constant, code.co_consts)))).encode())


def as_outermost(work: Callable[[], Any]) -> Any:
    """Calls `work`, at which each search up the stack ends, so that no call is attributed to its callers."""
    return work()


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and its callers, up to the call of `as_outermost`."""
    while frame is not None and frame.f_code is not as_outermost.__code__:
        yield frame
        frame = frame.f_back


def innermost_position(start: FrameType | None) -> CodePosition | None:
    """Returns the innermost line of a stack that is the user's, a library's or that of a layer of torch."""
    for frame in frames_from(start):
        code = frame.f_code
        whose = owner(code.co_filename)
        is_layer = whose == "torch" and code.co_name == "forward"
        if is_layer or (whose in ("user", "library") and not code.co_filename.startswith("<")):
            return code, frame.f_lasti
    return None


def span_of(position: CodePosition) -> Span:
    code, offset = position
    return code.co_filename, *next(itertools.islice(code.co_positions(), offset // 2, None))


def file_and_line(position: CodePosition) -> tuple[str, int]:
    code, offset = position
    line = next((number for start, end, number in code.co_lines() if start <= offset < end), None)
    return code.co_filename, line or code.co_firstlineno


def calling_position(start: FrameType | None, boundary: CodeType) -> CodePosition | None:
    """Returns the line of a stack to which a call is attributed.

    That is the user's line within the innermost module that has code beyond torch, else a library's line,
    else a line of one of torch's layers. `boundary` is the code that stands between one module's frames and
    its caller's.
    """
    library = layer = None
    for frame in frames_from(start):
        if library and frame.f_code is boundary:
            break
        name = frame.f_code.co_filename
        whose = owner(name)
        if whose == "user":
            return frame.f_code, frame.f_lasti
        if whose == "library" and not library and not name.startswith("<"):
            library = frame.f_code, frame.f_lasti
        if whose == "torch" and not layer and frame.f_code.co_name == "forward":
            layer = frame.f_code, frame.f_lasti
    return library or layer


def raising_position(error: BaseException) -> CodePosition | None:
    """Returns the innermost line of the user's that an error has come through, else of a library's."""
    positions: dict[str, CodePosition] = {}
    trace = error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        if not code.co_filename.startswith("<"):
            positions[owner(code.co_filename)] = code, trace.tb_lasti
        trace = trace.tb_next
    return positions.get("user") or positions.get("library")
