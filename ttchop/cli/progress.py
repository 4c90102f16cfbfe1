"""Progress on stderr: one line that is redrawn on a terminal, and a line now and then in a pipe."""

import os
import sys
import threading
import time
from typing import Self

from ttchop.engine.settings import Listener
from ttchop.text import count, one_line

_REDRAW_SECONDS, _PIPE_SECONDS = 0.25, 10.0


class Progress(Listener):
    def __init__(self) -> None:
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._name = self._stage = ""
        self._counts = (0, 0, 0)
        self._began = self._first_result = 0.0

    def __enter__(self) -> Self:
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over.set()
        self.rest()

    def rest(self) -> None:
        """Clear the line, for other output to follow."""
        with self._lock:
            if self._live and self._stage:
                _write("\r\x1b[K")
            self._stage = ""

    def model(self, name: str | None) -> None:
        self.rest()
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
        with self._lock:
            _write("\r\x1b[K" * self._live + text + "\n")

    def _tick(self) -> None:
        while not self._over.wait(_REDRAW_SECONDS if self._live else _PIPE_SECONDS):
            self._show()

    def _show(self) -> None:
        with self._lock:
            if not self._stage:
                return
            if self._live:
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                _write("\r\x1b[K" + one_line(self._text(), width - 1))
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
