"""Cuts a log of Tenstorrent's runtime into blocks: one for each program that ran, or error outside one."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ttchop.targets.diagnose import cause_in, plain

__all__ = ["Block", "parse_lines", "parse_log"]

_LONGEST_LINE = 64 * 1024
_LONGEST_TRACE = 64 * 1024

_PROGRESS = re.compile(r"(Starting|Finished) execution of program: (\S+)|Executing operation: (.*)")
_TTNN_OP = re.compile(r'(?:^|= )"?(ttnn\.\w+)["( ]')
# An assertion is logged where it fires, and printed again, with its backtrace, where it is caught.
_ERROR = re.compile(
    r"(?P<logged>TT_(?:FATAL|THROW|ASSERT): )"
    r"|(?P<caught>TT_(?:FATAL|THROW|ASSERT) @ )"
    r"|(?P<diagnostic>^(?:loc\(.*?\): |\S+:\d+:\d+: )?error: )"
    r"|(?P<exception>ERR\| Exception:|\|\s+FATAL \| )"
    r"|(?P<crash>Fatal Python error: |Segmentation fault|terminate called |PLEASE submit a bug report"
    r"|Stack dump:|LLVM ERROR: |Signal: .* \(\d+\))"
)
# What may follow within one error's trace.
_MAY_FOLLOW = {
    "logged": ("exception", "caught", "crash"),
    "exception": ("caught", "crash"),
    "caught": ("crash",),
    "diagnostic": ("crash",),
    "crash": ("crash", "caught"),
}
# A logger's line, or pytest's, that is not part of an error.
_UNRELATED = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|\s*\w+ \|\s+[A-Z]+ \| |={3,} |--- (?:op|whole graph) \d"
    r"|(?:PASSED|FAILED|Processing IR file:)(?:\s|$)"
)


class Block(NamedTuple):
    """One program or error of a log, with the fields of an entry in <id>_op_by_op_parsed.json."""

    success: bool
    last_ttnn_op: str | None  # where it failed; None for an error outside any program
    error_message: str | None
    error_trace: str | None


def parse_log(path: str | os.PathLike[str]) -> Iterator[Block]:
    """Yields a log file's blocks. Memory grows neither with the log nor with its longest line."""
    return parse_lines(_lines(path))


def parse_lines(lines: Iterable[str]) -> Iterator[Block]:
    """Yields the blocks of a log that is given line by line."""
    parser = _Parser()
    for line in lines:
        parser.feed(plain(line) if "\x1b" in line else line)
        if parser.done:
            yield from parser.done
            parser.done.clear()
    parser.close()
    yield from parser.done


def _lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yields a file's lines, each cut to a bounded length."""
    # A lone carriage return ends a line too: progress bars share the log.
    with open(path, encoding="utf-8", errors="replace") as log:
        while line := log.readline(_LONGEST_LINE):
            rest = line
            while len(rest) == _LONGEST_LINE and not rest.endswith("\n"):
                rest = log.readline(_LONGEST_LINE)
            yield line


@dataclass
class _Error:
    """An error whose trace is being collected."""

    last: str  # the form of its latest part
    own: bool  # it is more than a copy, in a traceback, of an earlier error
    lines: list[str] = field(default_factory=list)
    size: int = 0
    collecting: bool = True

    def add(self, line: str) -> None:
        if self.size < _LONGEST_TRACE:
            self.lines.append(line.rstrip())
            self.size += len(line)


class _Parser:
    """Follows the runtime's progress line by line, and puts each finished block into `done`."""

    def __init__(self) -> None:
        self.done: list[Block] = []
        self._last_message: str | None = None
        self._begin()

    def _begin(self) -> None:
        self._depth = 0  # programs that are running: main, and those that it called
        self._outer_op: str | None = None
        self._op: str | None = None
        self._error: _Error | None = None

    def feed(self, line: str) -> None:
        may_be_progress = "Executing" in line or "execution of" in line  # far quicker than the pattern
        if may_be_progress and (found := _PROGRESS.search(line)):
            verb, program, op = found.groups()
            if verb is None:
                self._execute(op)
            elif verb == "Finished":
                self._finish(program)
            elif line.endswith("\n") or program != "main":  # else it may be the start of a longer name
                self._start(program)
        elif part := _ERROR.search(line):
            self._fail(str(part.lastgroup), line)
        elif self._error and self._error.collecting:
            if _UNRELATED.match(line) and "ERR| " not in line:
                self._error.collecting = False
            else:
                self._error.add(line)

    def close(self, finished: bool = False) -> None:
        """Ends the open block. `finished` says that its program ran to the end."""
        if self._error:
            trace = "\n".join(self._error.lines).strip()
            message = " ".join((cause_in(trace, bool(self._depth)) or self._error.lines[0]).split())
            if self._depth or self._error.own or message != self._last_message:
                self.done.append(Block(False, self._op, message, trace))
            self._last_message = message
        elif self._depth:
            self.done.append(Block(finished, self._op, None, None))
        self._begin()

    def _start(self, name: str) -> None:
        if name == "main" or (self._error and not self._depth):
            self.close()
        self._error = None  # a program that goes on has survived its error
        self._depth += 1
        self._op = None

    def _execute(self, text: str) -> None:
        if not self._depth:  # the log begins inside a program
            self.close()
            self._depth = 1
        self._error = None
        if found := _TTNN_OP.search(text):
            self._op = found[1]
        elif re.search(r"\w\.\w+[\"( ]", text) is None:  # the line was cut before its op's name ended
            self._op = None
        if self._depth == 1:
            self._outer_op = self._op

    def _finish(self, name: str) -> None:
        if not self._depth:
            return
        self._error = None
        self._op = self._outer_op
        if self._depth > 1:
            self._depth -= 1
        elif "_const_eval_" not in name:  # else the log began inside it, and main goes on
            self.close(finished=True)

    def _fail(self, form: str, line: str) -> None:
        """Adds a line to the open error, or begins another if the line cannot be of the same trace."""
        error = self._error
        another = error and (
            form not in _MAY_FOLLOW[error.last] or (form == "crash" and not error.collecting)
        )
        # A diagnostic is the compiler's, so a program that still seems to be running was cut off.
        if another or form == "diagnostic":
            self.close()
        self._error = self._error or _Error(form, own=form != "caught")
        self._error.last, self._error.collecting = form, True
        self._error.add(line)
