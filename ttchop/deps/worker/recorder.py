"""Watch what this process reads: files, folders, variables and imports, also those that were absent.

It sees what goes through Python. A native library's own reads pass it by, except that a file which
Python only asked about counts as read: that is how safetensors and other native loaders are caught.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from ttchop.deps import files
from ttchop.deps.ownership import Owner, owner
from ttchop.records.manifest import Manifest, Search
from ttchop_cache import digest

_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# These differ from shell to shell, and libraries read them only to find programs or to format output.
# When the user's own code reads one, it counts.
_SHELL_VARIABLES = frozenset(
    {"PATH", "PWD", "SHELL", "USER", "LOGNAME", "TMPDIR", "TEMP", "TMP", "LANG", "LANGUAGE", "LC_ALL"}
    | {"LC_MESSAGES", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "DISPLAY"}
    | {"PYTEST_CURRENT_TEST"}
)


class Recorder:
    def __init__(self, environ: Mapping[str, str], ignore: str) -> None:
        """`environ` is the command's environment, and `ignore` our own scratch folder."""
        self.sources: dict[str, bytes] = {}  # the user's Python files, as they were compiled
        self.shadowed = False  # a library imported one of the user's files
        self._environ = environ
        self._ignore = ignore
        self._cwd = os.getcwd()
        self._started = time.time()
        self._paused = False
        self._libraries_count = True
        self._written: set[str] = set()
        self._clear()

    def _clear(self) -> None:
        self.user_variables: set[str] = set()
        self.user_files: set[str] = set()
        self._manifest = Manifest()
        self._installed: set[str] = set()
        self._searches: dict[str, set[str]] = {}

    def restart(self) -> None:
        """Forget all, and from now on leave out installed files: an export tracks those by content."""
        self._clear()
        self._libraries_count = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def install(self) -> None:
        """Hook this process for good."""
        sys.addaudithook(self._on_audit)
        sys.meta_path.insert(0, self)
        for name in ("stat", "lstat", "access"):
            self._spy(os, name, self._on_stat)
        self._spy(os, "getcwd", self._on_getcwd)
        self._spy(type(os.environ), "__getitem__", self._on_variable)
        self._spy(type(os.environ), "__iter__", self._on_all_variables)
        cached_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if owner(loader.path) == "user" and not loader.path.startswith(self._ignore):
                self.shadowed |= _reader(sys._getframe(1), True) == "library"
                return self._compile(os.path.abspath(loader.path))
            return cached_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def manifest(self) -> Manifest:
        with self.paused():
            found = self._manifest
            for module in list(sys.modules.values()) if self._libraries_count else ():
                # Not getattr: lazy modules answer that by importing.
                path = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(path, str) and os.path.isabs(path):
                    self._note_file(path, owner(path) == "user")
            for path in sorted(self._installed):
                found.installed[path] = now = files.stamp(path)
                if ":" in now and os.stat(path).st_ctime >= self._started:
                    found.installed[path] = "changed after it was loaded"
            for folder, names in self._searches.items():
                if not folder.startswith(self._ignore):
                    found.searches[folder] = Search(tuple(sorted(names)), files.importable(folder, names))
            return found

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """As the first finder, see each import that is tried, and leave the finding to the others."""
        if not self._paused and (self._libraries_count or _reader(sys._getframe(1), True) == "user"):
            for folder in sys.path if path is None else path:
                if isinstance(folder, str) and (path is None or owner(folder) == "user"):
                    self._searches.setdefault(self._absolute(folder), set()).add(name.rpartition(".")[2])

    def _compile(self, path: str) -> CodeType:
        # Never from a .pyc, which trusts size and mtime. The bytes that are hashed are the bytes that run.
        with self.paused():
            self._manifest.stamps.setdefault(path, files.stamp(path))
            with open(path, "rb") as file:
                self.sources[path] = source = file.read()
        self._manifest.files.setdefault(path, files.CONTENT + digest(source))
        return compile(source, path, "exec", dont_inherit=True)

    def _spy(self, holder: object, name: str, note: Callable[..., None]) -> None:
        real = getattr(holder, name)

        @functools.wraps(real)
        def spy(*args: Any, **kwargs: Any) -> Any:
            if not self._paused and kwargs.get("dir_fd") is None:
                note(sys._getframe(1), *args)
            return real(*args, **kwargs)

        for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if real in abilities:
                abilities.add(spy)
        setattr(holder, name, spy)

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in {"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect"} or self._paused:
            return
        frame = sys._getframe().f_back
        reader = _reader(frame)
        path = self._path("." if args[0] is None else args[0]) if reader else None
        if path is None:
            return
        if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)):
            self._written.add(path)
            if reader != "user" and self._manifest.files.get(path) == files.ABSENT:
                del self._manifest.files[path]  # a library that makes its own cache folder
        elif event in ("open", "sqlite3.connect"):
            self._note_file(path, reader == "user")
        elif frame and "importlib" in frame.f_code.co_filename:
            self._searches.setdefault(path, set())  # a look for installed packages
        elif owner(path) == "user" and path not in self._manifest.listings:
            with self.paused():
                self._manifest.listings[path] = files.listing(path)

    def _on_stat(self, frame: FrameType, target: object = None, *_: object) -> None:
        reader = _reader(frame)
        if reader and (path := self._path(target)):
            self._note_file(path, reader == "user")

    def _on_getcwd(self, frame: FrameType) -> None:
        if _reader(frame) == "user":
            self._absolute(".")

    def _on_variable(self, frame: FrameType, _: object, key: str | bytes) -> None:
        reader = _reader(frame)
        # A library that copies the environment, to start a program, does not depend on all of it.
        in_bulk = frame.f_code.co_name in ("__iter__", "copy") or not isinstance(key, str | bytes)
        if reader == "user" or (reader and not in_bulk and key not in _SHELL_VARIABLES):
            name = os.fsdecode(key)
            self._manifest.variables[name] = files.variable(name, self._environ)
            if reader == "user":
                self.user_variables.add(name)

    def _on_all_variables(self, frame: FrameType, environ: object) -> None:
        if _reader(frame) == "user":
            self._on_variable(frame, environ, "*")

    def _note_file(self, path: str, by_user: bool) -> None:
        whose = "ttchop" if path.startswith(self._ignore) else owner(path)
        if whose in ("library", "torch"):
            if self._libraries_count:
                self._installed.add(path)
        elif whose == "user" and path not in self._written and path not in self._manifest.files:
            with self.paused():
                if (before := files.stamp(path)) != files.ABSENT:
                    self._manifest.stamps[path] = before
                self._manifest.files[path] = files.state(path)
        if by_user:
            self.user_files.add(path)

    def _path(self, target: object) -> str | None:
        if not isinstance(target, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(target)
        if name.startswith("<") or not name:  # the "file" of generated code
            return None
        path = self._absolute(name)
        is_pseudo = path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/")
        return None if is_pseudo or path.startswith(self._ignore) or "__pycache__" in path else path

    def _absolute(self, path: str) -> str:
        if os.path.isabs(path):
            return path if ".." in path else os.path.normpath(path)  # ".." may cross a link
        with self.paused():
            self._manifest.cwd = self._manifest.cwd or self._cwd
            return os.path.abspath(path)


def _reader(frame: FrameType | None, past_imports: bool = False) -> Owner | None:
    """Who asked, looking past the standard library. None for the import system and for ttchop itself."""
    while frame is not None:
        name = frame.f_code.co_filename
        if name.startswith("<frozen importlib") and not past_imports:
            return None
        if name.endswith("linecache.py"):  # a warning or a traceback quotes a line
            return None
        if (whose := owner(name)) != "python":
            return None if whose == "ttchop" else whose
        frame = frame.f_back
    return "python"
