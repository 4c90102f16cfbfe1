"""Shows the progress of a build on stderr."""

import os
import sys
import threading
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Self

from ttchop.engine.context.settings import Listener
from ttchop.records.run import ModelRun
from ttchop.text import count, one_line
from ttchop_cache.notices import shown_by

_REDRAW_SECONDS, _PIPE_SECONDS = 0.25, 10.0
_RESULTS_FOR_AN_ESTIMATE = 10
_LONGEST_FINDING = 400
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
        self._name = self._stage = self._awaited = self._download = ""
        self._counts = self._last_counts = (0, 0, 0)
        self._began = 0.0
        self._results: list[float] = []  # when each of this stage's came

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

    def model(self, name: str | None, number: int, total: int) -> None:
        self.clear()
        self._name = f"model {number} of {total}, {name}: " if name else ""
        self._began, self._last_counts = time.monotonic(), (0, 0, 0)

    def model_done(self, model: ModelRun, folder: Path | None) -> None:
        from ttchop.report.terminal import result_line

        self.clear()
        report = f" Report: {folder}" if folder and model.analysis else ""
        self.line(
            one_line(f"{self._name.partition(',')[0]}: {result_line(model)}", _LONGEST_FINDING) + report
        )

    def stage(self, text: str) -> None:
        self._stage, self._counts, self._results = text, (0, 0, 0), []
        self._download = ""
        self._show()

    def downloading(self, text: str) -> None:
        begins, self._download = text and not self._download, text
        if begins:
            self._show()

    def counts(self, modules: int, done: int, queued: int) -> None:
        if done > self._counts[1]:
            self._results.append(time.monotonic())
        self._counts = self._last_counts = modules, done, queued

    def waiting_for(self, what: str) -> None:
        self._awaited = what

    def found(self, text: str) -> None:
        self.line(one_line(f"{self._name}found {text}", _LONGEST_FINDING))

    def edited(self, text: str) -> None:
        self.line(one_line(f"{self._name}{text}"))

    def interrupted(self) -> None:
        """Says how far a build that leaves no report had got."""
        _, done, queued = self._last_counts
        tested = f", with {done:,} of the {count(queued, 'program')} found so far tested" if queued else ""
        advice = "Finished work is kept, and the same command goes on from there."
        self.line(one_line(f"{self._name}interrupted{tested}. {advice}"))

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
        if self._download:
            text += f": downloading {self._download}"
        if queued:
            text += f": {count(modules, 'module')}, {done:,} of {count(queued, 'program')} tested"
        if self._awaited:
            text += f", waiting for {self._awaited}"
        if seconds := estimate(self._results, queued - done, now):
            text += f"; about {seconds:.0f} s for the rest of these"
        return text


def estimate(results: list[float], left: int, now: float) -> float | None:
    """Returns the seconds that `left` more tests should take, given when the results so far came.

    There are no grounds for one before several have come, or while a test takes longer than any before it.
    """
    gaps = [later - earlier for earlier, later in pairwise(results)]
    if len(results) < _RESULTS_FOR_AN_ESTIMATE or left < 2 or now - results[-1] > max(gaps):
        return None
    return sum(gaps) / len(gaps) * left


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
