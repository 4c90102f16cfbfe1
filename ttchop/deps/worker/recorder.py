"""Records what this process reads: files, folders, links, variables and imports, including absent ones.

There are two sources. Hooks in Python see what Python code opens or asks about, and know whose code it is.
The kernel's log (syscalls.py) has every file that is opened, and so adds what native code and child processes
read. An entry of the log that a hook has announced is left to that hook.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any
from urllib.parse import unquote, urlsplit
from zipimport import zipimporter

from ttchop.deps import files
from ttchop.deps.access_log import Access, AccessLog, Action, action_of
from ttchop.deps.loaded import module_files
from ttchop.deps.ownership import Owner, is_system, owner
from ttchop.deps.worker.ledger import Ledger
from ttchop.deps.worker.syscalls import Supervisor
from ttchop.records.manifest import Manifest, Search
from ttchop.text import escape_bytes
from ttchop_cache import digest

_BLIND_NOTE = (
    "{}, so ttchop does not see the files that native code or a child process opens. The model is loaded and"
    " exported anew in each build, and only the verdicts are reused."
)
_AUDITED = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "sqlite3.connect"})
_TIME_FIELDS = ("st_mtime", "st_mtime_ns", "st_ctime", "st_ctime_ns")
# These differ from shell to shell, and libraries read them only to find programs or to format output.
# One of them is a dependency only if the user's own code reads it.
_SHELL_VARIABLES = frozenset(
    {"PATH", "PWD", "SHELL", "USER", "LOGNAME", "TMPDIR", "TEMP", "TMP", "LANG", "LANGUAGE", "LC_ALL"}
    | {"LC_MESSAGES", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "DISPLAY"}
    | {"PYTEST_CURRENT_TEST"}
)


class _Thread(threading.local):
    """What differs between threads: one's pause must not hide another's reads."""

    paused = False


class Recorder:
    """Builds a manifest from hooks in this process, and from the log of its system calls.

    `environ` is the command's environment, whose values the manifest holds. `scratch` is ttchop's own folder,
    and nothing in it is a dependency. Without `seccomp` there is no such log, and each manifest is blind.
    """

    def __init__(self, environ: Mapping[str, str], scratch: str, seccomp: bool = True) -> None:
        self.sources: dict[str, bytes] = {}  # the user's Python files, as they were compiled
        self.notes: tuple[str, ...] = ()  # on what cannot be recorded here
        self._environ = environ
        self._scratch: tuple[str, ...] = (scratch,)
        self._log = AccessLog.create()
        self._supervisor = Supervisor(self._log) if seccomp else None
        self._cwd = os.getcwd()
        self._started = files.clock()
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._apart: Manifest | None = None  # see `apart`. Only its keys are filled in
        self._records_system = True
        self._announced: set[str] = set()  # the paths that Python is about to give to the kernel
        self._clear()

    def _clear(self) -> None:
        self.user_variables: set[str] = set()
        self.user_files: set[str] = set()
        self._manifest = Manifest()
        self._ledger = Ledger()
        self._listed_by_descriptor: set[str] = set()
        self._installed: set[str] = set()  # those that are not in `_manifest` yet
        self._modules: set[str] = set()  # the files of the Python modules that have been recorded
        self._searches: dict[str, set[str]] = {}

    def settle(self) -> None:
        """Takes the stamps of the installed files so far, so that no fork of this process need do so."""
        self._manifest.installed = self.manifest().installed
        self._installed.clear()
        self._ledger.settle()

    def go_on_in_fork(self, environ: Mapping[str, str], scratch: str, log: AccessLog) -> None:
        """Goes on recording in a fork that has moved to a command's folder, with a log of its own.

        Call `settle` before the fork.
        """
        self._environ = environ
        self._scratch += (scratch,)
        self._log.become(log)
        self._announced.clear()
        self._started, self._cwd = files.clock(), os.getcwd()
        self._manifest.cwd = self._manifest.cwd and self._cwd

    def restart(self) -> None:
        """Forgets what was recorded, and from now on leaves out the system's files that native code opens.

        An export calls this. It may be reused on another machine, where those files differ.
        """
        self.skip_log()
        self._clear()
        self._modules = set(module_files())
        self._records_system = False

    @contextlib.contextmanager
    def apart(self, wanted: bool) -> Iterator[Manifest]:
        """Yields a manifest that, if `wanted`, gets the user's paths and variables that the block reads.

        What a block within it reads is not its own.
        """
        found, before = Manifest(), self._apart
        if not (wanted or before):
            yield found
            return
        with self._up_to_date():
            self._apart = used = Manifest() if wanted else None
        try:
            yield found
        finally:
            with self._up_to_date():
                self._apart = before
                if used:
                    found.variables = used.variables
                    if used.files:
                        whole = self._ledger.manifest()
                        found.merge(whole.without(whole.files.keys() - used.files.keys()))
                        found.listings = {k: v for k, v in whole.listings.items() if k in used.files}

    def skip_log(self) -> None:
        """Passes over the log so far. A forked process calls this, as its siblings wrote to the same log."""
        self._log.skip()
        self._announced.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out what this thread reads through Python in the block."""
        before, self._thread.paused = self._thread.paused, True
        try:
            yield
        finally:
            self._thread.paused = before

    def install(self) -> None:
        """Installs the hooks in Python, which stay for the life of the process."""
        sys.addaudithook(self._on_audit)
        sys.meta_path.insert(0, self)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))
        self._hook(os, "open", self._on_os_open)
        self._hook(os, "stat", self._on_stat)
        self._hook(os, "access", self._on_stat)
        self._hook(os, "lstat", functools.partial(self._on_stat, follow_symlinks=False))
        self._hook(os, "readlink", self._on_readlink, while_paused=True)
        self._hook(os.DirEntry, "stat", self._on_entry_stat)
        self._hook(os.stat_result, "__getitem__", self._on_status_item)
        for name in _TIME_FIELDS:
            field = getattr(os.stat_result, name)
            setattr(os.stat_result, name, property(self._hooked(field.__get__, self._on_time)))
        self._hook(os, "getcwd", self._on_getcwd)
        self._hook(type(os.environ), "__getitem__", self._on_variable)
        self._hook(type(os.environ), "__iter__", self._on_all_variables)
        self._hook(zipimporter, "get_code", self._on_zipped_code)
        # It resolves the path of every module that is loaded, only to find the one that it is asked for.
        inspect.getmodule = self.paused()(inspect.getmodule)
        cached_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if owner(loader.path) == "user" and not loader.path.startswith(self._scratch):
                # A .pyc trusts size and mtime, so none is used: the bytes that are hashed are those that run.
                path = os.path.abspath(loader.path)
                shown = escape_bytes(path)  # torch-xla reads each frame's file name as UTF-8
                self.sources[shown] = source = self.read_source(path)
                return compile(source, shown, "exec", dont_inherit=True)
            return cached_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def follow_system_calls(self) -> None:
        """Adds the files that native code and child processes open from now on."""
        self.skip_log()
        if self._supervisor is None:
            self.notes = (_BLIND_NOTE.format("TTCHOP_SECCOMP is off"),)
        elif not self._supervisor.start():
            self.notes = (_BLIND_NOTE.format("This kernel or sandbox refuses the seccomp filter"),)

    @property
    def is_blind(self) -> bool:
        return bool(self.notes)

    def manifest(self) -> Manifest:
        """Returns all that was read so far."""
        with self._up_to_date():
            self._record_loaded_modules()
            found = self._ledger.manifest()
            found.merge(self._manifest)
            found.blind = self.is_blind
            for path in sorted(self._installed - found.installed.keys()):
                found.installed[path] = files.stamp_when_loaded(path, self._started)
            for folder, names in self._searches.items():
                if not folder.startswith(self._scratch):
                    found.searches[folder] = Search(tuple(sorted(names)), files.importable(folder, names))
            return found

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Records the folders that an import searches.

        The recorder is the first finder on `sys.meta_path`, so it sees every import that is tried. It finds
        nothing, which leaves the import to the other finders.
        """
        if self._thread.paused:
            return
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and (path is None or owner(folder) == "user"):
                self._searches.setdefault(self._absolute(folder), set()).add(name.rpartition(".")[2])
            elif isinstance(folder, str):  # a listing is smaller than the names of a package's modules
                self._list_installed(files.normal(folder))

    # Hooks

    def _hook(
        self, namespace: object, name: str, record: Callable[..., None], while_paused: bool = False
    ) -> None:
        real = getattr(namespace, name)
        hooked = functools.wraps(real)(self._hooked(real, record, while_paused))
        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if real in supported:
                supported.add(hooked)
        setattr(namespace, name, hooked)

    def _hooked(
        self, real: Callable[..., Any], record: Callable[..., None], while_paused: bool = False
    ) -> Callable[..., Any]:
        """Wraps a function so that `record` first gets the caller's frame and the arguments."""

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if while_paused or not self._thread.paused:
                record(sys._getframe().f_back, *args, **kwargs)
            return real(*args, **kwargs)

        return hooked

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _AUDITED:
            return
        target = "." if args[0] is None else args[0]
        if event in ("open", "os.listdir", "os.scandir"):
            self._announce(target)
        if self._thread.paused:
            return
        frame = sys._getframe().f_back
        if event == "open":
            self._on_open(frame, target, args[2])
        elif event == "sqlite3.connect":  # the kernel's log has its journal too
            self._on_stat(frame, _database_file(target))
        elif not (requester := _requester(frame)):
            return
        elif event == "os.mkdir":
            path = self._path(target, args[2] if args[2] >= 0 else None)
            if path and files.stamp(path) == files.ABSENT:
                self._record("make", path, requester)
        elif path := self._path(*((".", target) if isinstance(target, int) else (target,))):
            if isinstance(target, int):
                self._listed_by_descriptor.add(path)
            if frame and "importlib" in frame.f_code.co_filename:
                self._searches.setdefault(path, set())  # importlib is searching for installed packages
            else:
                self._record("list", path, requester)

    def _on_open(
        self, frame: FrameType | None, target: object, flags: int, folder: int | None = None
    ) -> None:
        requester: Owner | None
        if frame and frame.f_code.co_filename == "<frozen zipimport>":
            requester = _requester(frame, past_imports=True) or "python"
        elif frame and frame.f_code.co_name == "get_data" and _is_import_system(frame):
            requester = _requester(frame.f_back)  # not None if a loader is asked for a package's data
        else:
            requester = _requester(frame)
        if requester and (path := self._path(target, folder)):
            action = action_of(flags, files.stamp(path))
            self._record(None if action == "list" else action, path, requester)  # a listing has its own event

    def _on_os_open(
        self, frame: FrameType, path: object, flags: int, mode: int = 0, *, dir_fd: int | None = None
    ) -> None:
        """Stands in for the audit event, which lacks `dir_fd`."""
        self._on_open(frame, path, flags, dir_fd)

    def _on_stat(self, frame: FrameType | None, path: object = None, *_: object, **options: Any) -> None:
        if (requester := _requester(frame)) and (found := self._path(path, options.get("dir_fd"))):
            self._record(None if options.get("follow_symlinks", True) else "link", found, requester)

    def _on_entry_stat(self, frame: FrameType, entry: "os.DirEntry[Any]", **options: Any) -> None:
        if entry.path != entry.name:
            self._on_stat(frame, entry.path, **options)
            return
        # An entry of a folder that was listed by its descriptor does not know that folder.
        for path in [os.path.join(folder, os.fsdecode(entry.name)) for folder in self._listed_by_descriptor]:
            with self.paused():
                exists = os.path.lexists(path)
            if exists:
                self._on_stat(frame, path, **options)

    def _on_readlink(self, frame: FrameType, path: object = None, **options: Any) -> None:
        self._announce(path)
        if not self._thread.paused:
            self._on_stat(frame, path, follow_symlinks=False, **options)

    def _on_time(self, frame: FrameType | None, status: os.stat_result) -> None:
        # importlib.metadata looks at a folder's time only to keep its own listing fresh.
        if frame and "importlib" not in frame.f_code.co_filename and _requester(frame):
            with self._up_to_date():
                self._ledger.time(status)

    def _on_status_item(self, frame: FrameType, status: os.stat_result, index: object) -> None:
        if isinstance(index, slice) or index in (8, 9, -2, -1):  # ST_MTIME and ST_CTIME
            self._on_time(frame, status)

    def _on_zipped_code(self, _: FrameType, loader: zipimporter, name: str) -> None:
        """Keeps the source of a module that is imported from a zip file, as no file of its own has it."""
        if owner(loader.archive) == "user":
            with contextlib.suppress(ImportError):  # the import itself reports that
                if (path := loader.get_filename(name)).endswith(".py"):
                    self.sources[path] = loader.get_data(path)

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
                if self._apart:
                    self._apart.variables[name] = self._manifest.variables[name]

    def _on_all_variables(self, frame: FrameType, environ: object) -> None:
        if _requester(frame) == "user":
            self._on_variable(frame, environ, "*")

    # Recording

    def _announce(self, target: object) -> None:
        if isinstance(target, str | bytes | os.PathLike):
            self._log.append(
                Access("announced", "", str(os.getpid()), os.fsdecode(target).partition("\0")[0])
            )

    @contextlib.contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Takes in the kernel's log, so that the block's own entries follow all that happened before."""
        with self._lock, self.paused():
            for action, path, state, given in self._log.take():
                if action == "noted" or path.startswith(self._scratch):
                    continue
                if action == "announced":
                    if given and state == str(os.getpid()):  # a fork's hooks report to no one
                        self._announced.add(given)
                elif given in self._announced:
                    self._announced.remove(given)
                elif owner(path) != "user" or is_system(path):
                    if action == "read" and state != files.FOLDER:
                        self._record_installed(path)
                else:
                    if given and not os.path.isabs(given):
                        self._absolute(given)
                    self._enter(action, path, by_user=False, seen=state)
                    self.user_files.add(path)
            yield

    def _record(self, action: Action | None, path: str, requester: Owner) -> None:
        """Records a use of a path by Python code. No action means that it was only asked about."""
        if owner(path) == "user":
            with self._up_to_date():
                self._enter(action, path, by_user=requester == "user")
        elif action == "list":
            self._list_installed(path)
        elif action not in ("write", "make"):
            self._record_installed(path)
        if requester == "user":
            self.user_files.add(path)

    def _enter(self, action: Action | None, path: str, by_user: bool, seen: str | None = None) -> None:
        """Enters a use of one of the user's paths in the ledger."""
        ledger = self._ledger
        if self._apart:
            self._apart.files[path] = ""
        if action == "list":
            ledger.folder(path)
        elif action == "make":
            ledger.make(path)
        elif action == "write":
            ledger.write(path)
        else:
            if action == "update" and (seen or files.stamp(path)) == files.ABSENT:
                ledger.write(path)
            if state := ledger.file(path, opened=action in ("read", "update"), by_user=by_user, seen=seen):
                self._log.append(Access("noted", path, state))
            if action == "link":
                ledger.link(path)
            elif action == "update":
                ledger.write(path)

    def _record_installed(self, path: str) -> None:
        """Records a library's or the system's file, by its path alone."""
        if owner(path) in ("library", "torch") or (self._records_system and owner(path) == "user"):
            self._installed.add(path)

    def _list_installed(self, folder: str) -> None:
        if folder not in self._manifest.listings and owner(folder) in ("library", "torch"):
            with self.paused():
                self._manifest.listings[folder] = files.listing(folder)

    def _record_loaded_modules(self) -> None:
        for path in module_files():
            if path not in self._modules and not path.startswith(self._scratch):
                self._modules.add(path)
                self._record(None, path, owner(path))

    def read_source(self, path: str) -> bytes:
        """Returns one of the user's Python files, and records it."""
        with self._up_to_date():
            stamp = files.stamp(path)
            with open(path, "rb") as file:
                self.sources[path] = source = file.read()
            state = files.CONTENT + digest(source)
            self._ledger.source(path, stamp, state)
            self._log.append(Access("noted", path, state))
        return source

    def _path(self, target: object, folder: int | None = None) -> str | None:
        """Returns the absolute path that an argument names, or None if it is no file worth tracking.

        `folder` is the descriptor that a relative path starts from.
        """
        if not isinstance(target, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(target)
        if name.startswith("<") or not name or "\0" in name:  # "<" begins the "file" of generated code
            return None
        if folder is not None:
            name = os.path.join(files.link_target(f"/proc/self/fd/{folder}"), name)
        path = self._absolute(name)
        return (
            None if files.is_pseudo(path) or path.startswith(self._scratch) or "__pycache__" in path else path
        )

    def _absolute(self, path: str) -> str:
        """Returns an absolute path. A relative one makes the working folder a dependency."""
        if not os.path.isabs(path):
            self._manifest.cwd = self._cwd
            with self.paused():
                path = os.path.join(os.getcwd(), path)
        return files.normal(path)


def _database_file(name: object) -> object:
    """Returns the file that SQLite opens for a name or a URI, or None for a database in memory."""
    if isinstance(name, str) and name.startswith("file:"):
        name = unquote(urlsplit(name).path, errors="surrogateescape")
    return None if name == ":memory:" else name


def _is_import_system(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _requester(frame: FrameType | None, past_imports: bool = False) -> Owner | None:
    """Returns whose code caused a read, looking past the standard library.

    Returns None for ttchop itself, and for the import system unless `past_imports` is set.
    """
    while frame is not None:
        name = frame.f_code.co_filename
        if _is_import_system(frame) and not past_imports:
            return None
        if name.endswith("linecache.py"):  # a warning or a traceback quotes a line
            return None
        if (whose := owner(name)) != "python":
            return None if whose == "ttchop" else whose
        frame = frame.f_back
    return "python"
