"""Imports a model's libraries in the fork server, so that a build under `watch` need not wait for them.

A worker must end up as if it had made these imports itself. So the server runs only the model's leading
imports, which nothing of the user's can have prepared, and each worker first checks that they still lead.
"""

import sys
from typing import Any

from msgspec.structs import replace

from ttchop.deps.check import changes
from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.messages import Preloaded
from ttchop.frontends.worker.capture.generators import generator_states, seed
from ttchop.frontends.worker.capture.user_file import put_folder_on_path
from ttchop.frontends.worker.leading_imports import leading_imports
from ttchop.records.manifest import Manifest


class Preloader:
    """The imports that a server has made ahead, and what they read."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._file: str | None = None
        self._bound: list[tuple[str, dict[str, Any]]] = []  # each statement, with the names that it bound
        self._read = self._manifest()
        self._state: Preloaded = "valid"

    def extend(self, file: str) -> None:
        """Runs those of a file's leading imports that have not been run. This is called in the server."""
        self._file = file
        put_folder_on_path(file)
        with self._recorder.paused():
            statements = leading_imports(file, _read_bytes)
        if len(statements) <= len(self._bound) or self._judge(statements) != "valid":
            return
        self._recorder.skip_log()
        sys.argv = [file]
        seed()
        before = _effects(self._recorder)
        try:
            self._bound += [(one, _run(one, file)) for one in statements[len(self._bound) :]]
            # The worker runs each statement again, after all the others. A later import may have replaced
            # what an earlier one bound.
            if _effects(self._recorder) != before or any(
                _ids(_run(statement, file)) != _ids(names) for statement, names in self._bound
            ):
                self._state = "unsafe"
        except (Exception, SystemExit):
            self._state = "outdated"  # a new server's worker reports the error
        self._read = self._manifest()

    def check(self) -> Preloaded:
        """Returns whether a load may start from this server's imports. This is called in a new worker."""
        with self._recorder.paused():
            # The files are recorded as they are now, so an edit before they are imported is noticed.
            return self._judge(leading_imports(self._file, self._recorder.read_source) if self._file else [])

    def _judge(self, statements: list[str]) -> Preloaded:
        if self._state != "valid":
            return self._state
        done = [statement for statement, _ in self._bound]
        with self._recorder.paused():
            return (
                "outdated"
                if statements[: len(done)] != done or any(changes(self._read, None, "/"))
                else "valid"
            )

    def _manifest(self) -> Manifest:
        return replace(self._recorder.manifest(), variables={}, cwd=None)  # these stay while `watch` runs


def _read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _run(statement: str, file: str) -> dict[str, Any]:
    """Runs an import statement as a line of the user's file, and returns the names that it bound."""
    names: dict[str, Any] = {}
    exec(compile(statement, file, "exec", dont_inherit=True), {"__name__": "preload"}, names)
    return names


def _ids(names: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in names.items()}


def _effects(recorder: Recorder) -> object:
    """Returns what an import must leave alone: the user's modules, and the generators that a worker seeds."""
    return set(recorder.sources), generator_states()
