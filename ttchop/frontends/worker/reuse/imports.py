"""Notes all that runs while the user's files are imported, and what that reads."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

from ttchop.deps import files
from ttchop.deps.ownership import owner
from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.worker.code.source import Sources
from ttchop.records.manifest import Manifest
from ttchop_cache import digest


class Imports:
    """The imports of the user's files in this process. A library's own import is no part of them."""

    def __init__(self) -> None:
        self._ran: dict[int, CodeType] = {}
        self._read: list[str] = []
        self._digest = (0, 0), ""

    def follow(self, recorder: Recorder) -> None:
        """Follows each import from now on, for the life of the process."""
        loaders: Any = next(one for one in SourceFileLoader.__mro__ if "exec_module" in vars(one))  # zip too
        run = loaders.exec_module

        def exec_module(loader: object, module: ModuleType) -> None:
            path = vars(module).get("__file__")
            is_users = isinstance(path, str) and owner(path) == "user"
            before = sys.gettrace()
            outer = before.args[0] if getattr(before, "func", None) == self._note else before  # type: ignore[union-attr]
            with recorder.apart(is_users) as read:
                sys.settrace(partial(self._note, outer) if is_users else outer)
                try:
                    run(loader, module)
                finally:
                    sys.settrace(before)
            self._read += _states(read, recorder, str(path))

        loaders.exec_module = exec_module

    def digest(self, sources: Sources) -> str:
        """Returns a digest of the statements and functions that ran, and of what they read."""
        if self._digest[0] != (size := (len(self._ran), len(self._read))):
            ran = [sources.as_it_ran(code) for code in list(self._ran.values())]
            self._digest = size, digest(ascii((ran, self._read)).encode())
        return self._digest[1]

    def _note(self, outer: Callable[..., object] | None, frame: FrameType, *event: object) -> None:
        if owner(frame.f_code.co_filename) == "user":
            self._ran[id(frame.f_code)] = frame.f_code
        if outer:
            outer(frame, *event)


def _states(read: Manifest, recorder: Recorder, importing: str) -> list[str]:
    """Returns what a file found as it was imported, in words that hold in any folder.

    Source files are left out, as their comments do not count. So is an absent file, which counts once found.
    """
    found = {
        path: state
        for path, state in read.files.items()
        if state != files.ABSENT and path not in recorder.sources and not importing.startswith(path + os.sep)
    }
    links = {path: target for path, target in read.links.items() if target and path in found}
    named = (found, links, read.times, read.listings, read.variables)
    return [f"{os.path.basename(name)} {state}" for states in named for name, state in sorted(states.items())]


IMPORTS = Imports()
