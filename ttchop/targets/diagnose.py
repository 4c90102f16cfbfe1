"""Reads the cause of a failure out of the toolchain's output. Python itself sees only an error code."""

import re
from typing import NamedTuple

from ttchop.ir.text import without_markers
from ttchop.records.depths import Stage
from ttchop.records.kinds import Kind
from ttchop.records.verdict import Verdict

CHIP_IN_USE = re.compile(r"Waiting for lock 'CHIP_IN_USE.*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ASSERTION = re.compile(r"(?:^|\| |: )(TT_(?:FATAL|THROW|ASSERT): .*?)(?: \(\w+\.\w+:\d+\))?$", re.M)
_EXCEPTION = re.compile(
    r"(TT_(?:FATAL|THROW|ASSERT)) @ [^\n]*?:\d+: ([^\n]*)(?:\ninfo:\n(.+?)(?=\nbacktrace:|\}?\s*\Z))?", re.S
)
_DIAGNOSTIC = re.compile(r"^(?:loc\(.*?\): |\S+:\d+:\d+: )?error: (.*)", re.M)
_PLACE = re.compile(r'-"?:(\d{1,12}):(\d{1,12})')
_FUNCTION = re.compile(r" *func\.func (?:\w+ )?@(\w+)")
_LAST_WORDS = re.compile(
    r"(LLVM ERROR: .*|Assertion .* failed.*|UNREACHABLE executed.*)|what\(\):\s+(.*)|FATL\| (.*)", re.M
)
_PLUGIN_ERROR = re.compile(r"ERR\| (?:Exception:\s*\{)?(.+?)\}?$", re.M)
_RUNTIME_FATAL = re.compile(r"\|\s+FATAL \| (.+)")

_MEMORY = re.compile(
    r"Out of Memory|beyond max L1 size|clash with L1 buffers"
    r"|exceeds per-core L1 capacity|requires more memory than available",
    re.I,
)
_LEFT_OUT = re.compile(r"[^\n{|]*(?:not linked in this libtt build|could not find dylib)")
_HANG = re.compile(r"device timeout[^\n]*potential hang")
_STUCK_CARD = re.compile(
    rf"{_HANG.pattern}|(?:reset|resetting) the board|board should be reset| is hung"
    r"|Time(?:out|d out) waiting for (?:ARC|ETH|Ethernet|SMBus)"
)
DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_MACHINE = re.compile(
    rf"{DISK_FULL.pattern}|Text file busy|Cannot allocate memory|std::bad_alloc"
    r"|Too many open files|Read-only file system|Resource temporarily unavailable|Killed signal terminated"
    r"|cannot map elf file|filesystem error: cannot (?:rename|copy)"  # the kernel cache was disturbed
    r"|(?:g\+\+|cc1plus|sfpi)[^\n]*(?:not found|No such file or directory|Permission denied)"
)
_KERNEL_BUILD = re.compile(r"build failed|Failed to generate binaries|(?:compile|link) failure")
_LONGEST_MESSAGE = 1000
_LONGEST_TRACE = 20_000


class Diagnosis(NamedTuple):
    """A failure's kind and cause, and whether that may be stored."""

    kind: Kind
    message: str
    trace: str
    bytes_wanted: int | None = None
    bytes_available: int | None = None
    reusable: bool = True

    def verdict(self, stage: Stage) -> Verdict:
        return Verdict(
            stage=stage,
            kind=self.kind,
            message=self.message,
            trace=self.trace,
            bytes_wanted=self.bytes_wanted,
            bytes_available=self.bytes_available,
        )


def plain(output: str) -> str:
    """Returns output without its colours."""
    return _COLOUR.sub("", output)


def machine_fault(output: str) -> str | None:
    """Returns the line that shows the host to be at fault, if there is one."""
    return next((line.strip() for line in output.splitlines() if _MACHINE.search(line)), None)


def says_card_is_stuck(output: str) -> bool:
    """Returns whether the runtime or its driver says that the chip does not answer."""
    return bool(_STUCK_CARD.search(output))


def has_diagnostic(output: str) -> bool:
    """Returns whether the compiler has reported an error, as it does when it refuses a program."""
    return bool(_DIAGNOSTIC.search(output))


def line_of_diagnostic(output: str, program: str) -> int | None:
    """Returns the line of the op in `main` that the compiler's first error is about, if it shows one.

    An argument stands for the first op that reads it, and an op of a decomposition for its composite.
    """
    first = _DIAGNOSTIC.search(output)
    place = first and _PLACE.search(output, first.start(), first.start(1))
    lines = without_markers(program).split("\n")
    if not first or not place or not 0 < int(place[1]) <= len(lines):
        return None
    number = int(place[1])
    functions = [found for line in lines[:number] if (found := _FUNCTION.match(line))]
    if functions[1:]:
        name = f"@{functions[-1][1]}"
    elif numbered := re.search(r"for argument (\d+)", first[1]):
        name = f"%arg{numbered[1]}"
    elif argument := functions and re.match(r"%arg\d+(?=:)", lines[number - 1][int(place[2]) - 1 :]):
        name = argument[0]
    else:
        return number if functions and not _FUNCTION.match(lines[number - 1]) else None
    uses = re.compile(rf"= .*{name}\b")
    return next(
        (n for n, line in enumerate(lines, 1) if not _FUNCTION.match(line) and uses.search(line)), None
    )


def diagnose(output: str, error: str, compiled: bool, crashed: bool = False) -> Diagnosis:
    """Classifies a failure by the toolchain's `output`. `error` is the exception, or how the worker died."""
    cause = cause_in(f"{output}\n{error}", compiled)
    message = f"{error}: {cause}" if crashed and cause else cause or error
    message = " ".join(message.split())[:_LONGEST_MESSAGE]
    trace = f"{output.strip()}\n{error}".strip()
    if len(trace) > _LONGEST_TRACE:
        trace = f"{trace[: _LONGEST_TRACE // 2]}\n[...]\n{trace[-_LONGEST_TRACE // 2 :]}"
    if _LEFT_OUT.search(message):
        return Diagnosis("inconclusive", message, trace)
    if _HANG.search(message):
        return Diagnosis("timeout", message, trace, reusable=False)
    if _MEMORY.search(message):
        return Diagnosis("out_of_memory", message, trace, *_byte_counts(message))
    kind: Kind = "crash" if crashed else "runtime_error" if compiled else "unsupported"
    # A kernel that does not build may be the fault of this machine's kernel compiler.
    return Diagnosis(kind, message, trace, reusable=not _KERNEL_BUILD.search(output))


def cause_in(output: str, compiled: bool = True) -> str | None:
    """Returns the line of `output` that best explains a failure.

    Before a program is compiled, diagnostics go first: the optimiser provokes assertions that it survives.
    """
    finders = (_assertion, _diagnostic) if compiled else (_diagnostic, _assertion)
    for finder in finders:
        if found := finder(output):
            return found
    for pattern in (_LEFT_OUT, _LAST_WORDS, _RUNTIME_FATAL, _PLUGIN_ERROR):
        if match := pattern.search(output):
            return next(filter(None, match.groups()), match[0]).strip()
    return None


def _assertion(output: str) -> str | None:
    raised, logged = _EXCEPTION.search(output), _ASSERTION.findall(output)
    if raised and (raised[3] or not logged):  # without its `info`, it has only the condition
        return f"{raised[1]}: {raised[3] or raised[2]}"
    return logged[-1] if logged else None


def _diagnostic(output: str) -> str | None:
    return "; ".join(list(dict.fromkeys(_DIAGNOSTIC.findall(output)))[:3]) or None


def _byte_counts(message: str) -> tuple[int | None, int | None]:
    """Returns the bytes wanted and the bytes available, as far as a message on memory gives them."""

    def number(pattern: str) -> int | None:
        found = re.search(pattern, message)
        return int(found[1]) if found else None

    if wanted := number(r"allocate (\d+) B"):
        each = number(r"free: (\d+) B" if "free: " in message else r"bank size is (\d+) B")
        return wanted, each and each * (number(r"across (\d+) banks") or 1)
    if wanted := number(r"grow to (\d+) B"):
        return wanted, number(r"max L1 size of (\d+) B")
    if wanted := number(r"\((\d+) B\) exceeds"):
        return wanted, number(r"L1 capacity \((\d+) B")
    if available := number(r"Available L1: (\d+) bytes"):
        return None, available
    return number(r"region ends at (\d+)"), number(r"L1 buffer allocated at (\d+)")
