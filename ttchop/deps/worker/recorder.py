"""Records what this process reads: files, folders, variables and imports, including absent ones.

Only reads that go through Python are seen, and a native library's own reads are not. However, a file that
Python only asked about counts as read, which catches safetensors and other native loaders.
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
# One of them is a dependency only if the user's own code reads it.
_SHELL_VARIABLES = frozenset(
    {"PATH", "PWD", "SHELL", "USER", "LOGNAME", "TMPDIR", "TEMP", "TMP", "LANG", "LANGUAGE", "LC_ALL"}
    | {"LC_MESSAGES", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "DISPLAY"}
    | {"PYTEST_CURRENT_TEST"}
)


class Recorder:
    """Builds a manifest from hooks in this process.

    `environ` is the command's environment, whose values the manifest holds. `scratch` is ttchop's own folder,
    and nothing in it is a dependency.
    """

    def __init__(self, environ: Mapping[str, str], scratch: str) -> None:
        self.sources: dict[str, bytes] = {}  # the user's Python files, as they were compiled
        self.shadowed = False  # a library imported one of the user's files
        self._environ = environ
        self._scratch = scratch
        self._cwd = os.getcwd()
        self._started = time.time()
        self._paused = False
        self._records_libraries = True
        self._written: set[str] = set()
        self._clear()

    def _clear(self) -> None:
        self.user_variables: set[str] = set()
        self.user_files: set[str] = set()
        self._manifest = Manifest()
        self._installed: set[str] = set()
        self._searches: dict[str, set[str]] = {}

    def restart(self) -> None:
        """Forgets all that was recorded, and leaves installed files out from now on.

        An export calls this, as it tracks installed files by their content.
        """
        self._clear()
        self._records_libraries = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def install(self) -> None:
        """Installs the hooks, which stay for the life of the process."""
        sys.addaudithook(self._on_audit)
        sys.meta_path.insert(0, self)
        for name in ("stat", "lstat", "access"):
            self._hook(os, name, self._on_stat)
        self._hook(os, "getcwd", self._on_getcwd)
        self._hook(type(os.environ), "__getitem__", self._on_variable)
        self._hook(type(os.environ), "__iter__", self._on_all_variables)
        cached_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if owner(loader.path) == "user" and not loader.path.startswith(self._scratch):
                self.shadowed |= _requester(sys._getframe(1), past_imports=True) == "library"
                return self._compile(os.path.abspath(loader.path))
            return cached_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def manifest(self) -> Manifest:
        """Returns all that was read so far."""
        with self.paused():
            found = self._manifest
            if self._records_libraries:
                self._record_loaded_modules()
            for path in sorted(self._installed):
                found.installed[path] = now = files.stamp(path)
                if files.is_file_stamp(now) and os.stat(path).st_ctime >= self._started:
                    found.installed[path] = "changed after it was loaded"
            for folder, names in self._searches.items():
                if not folder.startswith(self._scratch):
                    found.searches[folder] = Search(tuple(sorted(names)), files.importable(folder, names))
            return found

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Records the folders that an import searches.

        The recorder is the first finder on `sys.meta_path`, so it sees every import that is tried. It finds
        nothing, which leaves the import to the other finders.
        """
        if self._paused:
            return
        if self._records_libraries or _requester(sys._getframe(1), past_imports=True) == "user":
            for folder in sys.path if path is None else path:
                if isinstance(folder, str) and (path is None or owner(folder) == "user"):
                    self._searches.setdefault(self._absolute(folder), set()).add(name.rpartition(".")[2])

    def _record_loaded_modules(self) -> None:
        for module in list(sys.modules.values()):
            # Not getattr(module, "__file__"), which a lazy module answers by importing.
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and os.path.isabs(path):
                self._record_file(path, by_user=owner(path) == "user")

    def _compile(self, path: str) -> CodeType:
        """Compiles one of the user's files from its source, and records the file.

        A .pyc trusts size and mtime, so none is used: the bytes that are hashed are the bytes that run.
        """
        with self.paused():
            self._manifest.stamps.setdefault(path, files.stamp(path))
            with open(path, "rb") as file:
                self.sources[path] = source = file.read()
        self._manifest.files.setdefault(path, files.CONTENT + digest(source))
        return compile(source, path, "exec", dont_inherit=True)

    def _hook(self, namespace: object, name: str, record: Callable[..., None]) -> None:
        """Wraps a function so that `record` first gets the caller's frame and the positional arguments."""
        real = getattr(namespace, name)

        @functools.wraps(real)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if not self._paused and kwargs.get("dir_fd") is None:
                record(sys._getframe(1), *args)
            return real(*args, **kwargs)

        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if real in supported:
                supported.add(hooked)
        setattr(namespace, name, hooked)

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Records an opened file or a listed folder. A file that this process wrote is no dependency."""
        if event not in {"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect"} or self._paused:
            return
        frame = sys._getframe().f_back
        requester = _requester(frame)
        path = self._path("." if args[0] is None else args[0]) if requester else None
        if path is None:
            return
        if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)):
            self._written.add(path)
            if requester != "user" and self._manifest.files.get(path) == files.ABSENT:
                del self._manifest.files[path]  # a library that makes its own cache folder
        elif event in ("open", "sqlite3.connect"):
            self._record_file(path, requester == "user")
        elif frame and "importlib" in frame.f_code.co_filename:
            self._searches.setdefault(path, set())  # importlib is searching for installed packages
        elif owner(path) == "user" and path not in self._manifest.listings:
            with self.paused():
                self._manifest.listings[path] = files.listing(path)

    def _on_stat(self, frame: FrameType, target: object = None, *_: object) -> None:
        requester = _requester(frame)
        if requester and (path := self._path(target)):
            self._record_file(path, requester == "user")

    def _on_getcwd(self, frame: FrameType) -> None:
        if _requester(frame) == "user":
            self._absolute(".")

    def _on_variable(self, frame: FrameType, _: object, key: str | bytes) -> None:
        requester = _requester(frame)
        # A library that copies the environment, to start a program, does not depend on all of it.
        in_bulk = frame.f_code.co_name in ("__iter__", "copy") or not isinstance(key, str | bytes)
        if requester == "user" or (requester and not in_bulk and key not in _SHELL_VARIABLES):
            name = os.fsdecode(key)
            self._manifest.variables[name] = files.variable(name, self._environ)
            if requester == "user":
                self.user_variables.add(name)

    def _on_all_variables(self, frame: FrameType, environ: object) -> None:
        if _requester(frame) == "user":
            self._on_variable(frame, environ, "*")

    def _record_file(self, path: str, by_user: bool) -> None:
        """Records a user's file by its state when first read, and an installed file by its path alone."""
        whose = "ttchop" if path.startswith(self._scratch) else owner(path)
        if whose in ("library", "torch"):
            if self._records_libraries:
                self._installed.add(path)
        elif whose == "user" and path not in self._written and path not in self._manifest.files:
            with self.paused():
                if (before := files.stamp(path)) != files.ABSENT:
                    self._manifest.stamps[path] = before
                self._manifest.files[path] = files.state(path)
        if by_user:
            self.user_files.add(path)

    def _path(self, target: object) -> str | None:
        """Returns the absolute path that an argument names, or None if it is no file worth tracking."""
        if not isinstance(target, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(target)
        if name.startswith("<") or not name:  # the "file" of generated code
            return None
        path = self._absolute(name)
        is_pseudo = path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/")
        return None if is_pseudo or path.startswith(self._scratch) or "__pycache__" in path else path

    def _absolute(self, path: str) -> str:
        """Returns an absolute path. A relative one makes the working folder a dependency."""
        if os.path.isabs(path):
            return path if ".." in path else os.path.normpath(path)  # ".." may cross a link
        with self.paused():
            self._manifest.cwd = self._manifest.cwd or self._cwd
            return os.path.abspath(path)


def _requester(frame: FrameType | None, past_imports: bool = False) -> Owner | None:
    """Returns whose code caused a read, looking past the standard library.

    Returns None for ttchop itself, and for the import system unless `past_imports` is set.
    """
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
