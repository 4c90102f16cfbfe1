"""Imports a model's libraries in a resident, so that its builds need not wait for them.

A worker must end up as if it had made these imports itself. So the resident runs only the model's leading
imports, which nothing of the user's can have prepared, and each worker first checks that they still lead.
"""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from ttchop.deps.worker.recorder import Recorder
from ttchop.errors import ToolError
from ttchop.frontends.worker.file_positions import FilePositions
from ttchop.frontends.worker.load.hub import COMMON_IMPORTS
from ttchop.frontends.worker.load.leading_imports import leading_imports
from ttchop.frontends.worker.load.user_file import put_folder_on_path
from ttchop.frontends.worker.load.zoo import is_in_zoo
from ttchop.frontends.worker.tensors.generators import generator_states, seed
from ttchop.records.options import HUB_PREFIX
from ttchop.workers.forking import end, fork

_TRIAL_SECONDS = 5.0
_PARALLEL_SIZE = 2**18  # torch spreads an op on so many values over its threads


class Preloader:
    """The imports that a server has made ahead."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: list[str] = []

    def import_ahead(self, file: str, statements: list[str]) -> None:
        """Runs a file's leading imports. Raises ToolError if a fork would not be as if it had run them."""
        _set_search_path(file)
        sys.argv = [file]
        seed()
        before = self._effects()
        bound = [_run(statement, file) for statement in statements]
        # The worker runs each statement again, after all the others. A later import may have replaced what
        # an earlier one bound.
        again = [_run(statement, file) for statement in statements]
        if self._effects() != before or list(map(_ids, bound)) != list(map(_ids, again)):
            raise ToolError("the imports have an effect that a fork would lose or see twice")
        # If an import has used torch's threads, a fork would wait for them for ever.
        if end(fork(lambda: torch.ones(_PARALLEL_SIZE).add(1), os.devnull), _TRIAL_SECONDS):
            raise ToolError("torch does not work in a fork after these imports")
        self._made = statements

    def other_imports_wanted(self, file: str) -> list[str] | None:
        """Returns the imports that a server for this file should make, or None if this server is the one.

        This is called in a new worker.
        """
        _set_search_path(file)
        # With imports made, the files are recorded as they are now, so an edit before the load is noticed.
        read = self._recorder.read_source if self._made else lambda path: Path(path).read_bytes()
        with self._recorder.paused():
            statements = COMMON_IMPORTS if file == HUB_PREFIX else leading_imports(file, read)
        made, rest = statements[: len(self._made)], statements[len(self._made) :]
        return statements if made != self._made or any(map(_is_slow, rest)) else None

    def _effects(self) -> object:
        """Returns what an import must leave alone: all that a worker sets up, shares or cannot inherit."""
        sources, open_files = set(self._recorder.sources), FilePositions().descriptors
        return sources, generator_states(), os.getcwd(), threading.active_count(), open_files


def _set_search_path(file: str) -> None:
    """Lets imports find what they will find when the model loads."""
    if file != HUB_PREFIX and not is_in_zoo(file):
        put_folder_on_path(file)


def _is_slow(statement: str) -> bool:
    """Returns whether an import would load more of a library than is loaded. Python's own are quick."""
    _, module, *rest = statement.split()
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    return module not in sys.modules or any(name not in vars(sys.modules[module]) for name in rest[1:])


def _run(statement: str, file: str) -> dict[str, Any]:
    """Runs an import statement as a line of the user's file, and returns the names that it bound."""
    names: dict[str, Any] = {}
    exec(compile(statement, file, "exec", dont_inherit=True), {"__name__": "preload"}, names)
    return names


def _ids(names: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in names.items()}
