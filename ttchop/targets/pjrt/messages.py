"""What a station and its worker tell each other."""

from msgspec import Struct

from ttchop.records.job import Job
from ttchop.records.targets import Target
from ttchop.records.verdict import Comparison


class PjrtSetup(Struct):
    target: Target
    kernels: str
    runs: bool  # programs will be run, so import what that takes


class Open(Struct):
    """A worker's first message. The answer is the chip's architecture."""

    environ: dict[str, str]


class RunJob(Struct):
    job: Job
    folder: str  # for the IR that the compiler writes


class Compiled(Struct, tag=True):
    """Sent at once, so that a later crash is not laid to the compiler."""

    seconds: float


class Finished(Struct, tag=True):
    error: str | None = None  # the plugin's exception; the real cause is in the worker's output
    seconds: dict[str, float] = {}
    levels: tuple[Comparison, ...] = ()
    first_bad_line: int | None = None
    unable: str = ""  # why it could not be run at all
    uncompared: str = ""  # why there is no reference to compare with


class SoFar(Struct, tag=True):
    """The answer if no other comes. The program has run, so a crash in what follows is not its fault."""

    finished: Finished


class Broken(Struct, tag=True):
    """A fault of ttchop or the host, never of the program."""

    trace: str
