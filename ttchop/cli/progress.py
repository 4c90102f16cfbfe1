"""Shows the progress of a build on stderr."""

import os
import sys
import threading
import time
from contextlib import ExitStack
from typing import Self

from ttchop.engine.settings import Listener
from ttchop.text import count, one_line
from ttchop_cache.notices import shown_by

_REDRAW_SECONDS, _PIPE_SECONDS = 0.25, 10.0
_ERASE_LINE = "\r\x1b[K"


class Progress(Listener):
    """Redraws one line on a terminal, and writes a line now and then to a pipe.

    Inside its `with` block it also shows all notices and warnings, which would otherwise break that line.
    """

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._stack = ExitStack()
        self._name = self._stage = ""
        self._counts = (0, 0, 0)
        self._began = self._first_result = 0.0

    def __enter__(self) -> Self:
        self._stack.enter_context(shown_by(self.line))
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self._stopped.set()
            self.clear()

    def clear(self) -> None:
        """Erases the line until the next stage begins, so that other output can follow."""
        with self._lock:
            if self._on_terminal and self._stage:
                _write(_ERASE_LINE)
            self._stage = ""

    def model(self, name: str | None) -> None:
        self.clear()
        self._name, self._counts = f"{name}: " if name else "", (0, 0, 0)
        self._began, self._first_result = time.monotonic(), 0.0

    def stage(self, text: str) -> None:
        self._stage = text
        self._show()

    def counts(self, modules: int, done: int, queued: int) -> None:
        self._counts = modules, done, queued
        if done and not self._first_result:
            self._first_result = time.monotonic()

    def line(self, text: str) -> None:
        """Writes text that stays. On a terminal, the progress line is then drawn again below it."""
        with self._lock:
            _write(f"{_ERASE_LINE}{text}\n" if self._on_terminal else f"{text}\n")

    def _tick(self) -> None:
        while not self._stopped.wait(_REDRAW_SECONDS if self._on_terminal else _PIPE_SECONDS):
            self._show()

    def _show(self) -> None:
        with self._lock:
            if not self._stage:
                return
            if self._on_terminal:
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                _write(_ERASE_LINE + one_line(self._text(), width - 1))
            else:
                _write(one_line(self._text()) + "\n")

    def _text(self) -> str:
        now, (modules, done, queued) = time.monotonic(), self._counts
        text = f"[{now - self._began:.0f} s] {self._name}{self._stage}"
        if modules:
            text += f": {count(modules, 'module')}, {done:,} of {count(queued, 'program')} tested"
        if 1 < done < queued:  # the first result also paid for starting the toolchain
            text += f", about {(now - self._first_result) / (done - 1) * (queued - done):.0f} s to go"
        return text


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
