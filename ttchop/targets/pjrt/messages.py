"""What a PJRT runner and its worker tell each other."""

from msgspec import Struct

from ttchop.records.job import Job
from ttchop.records.memory import Memory
from ttchop.records.sharding import Spec
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict
from ttchop.targets.compared import Compared


class PjrtSetup(Struct):
    """The fork server's first message."""

    target: Target
    kernels: str
    runs: bool  # programs will be run, so import what that takes


class OpenDevice(Struct, tag=True):
    """A worker's first message. The answer is the chip's architecture."""

    environ: dict[str, str | None]  # None unsets a variable
    skips_kernels: bool


class RunJob(Struct):
    """Asks for one job. The answers are a Doubt if any, Compiled, each SoFar, and Finished or Broken."""

    job: Job
    folder: str  # for the IR that the compiler writes
    on_cpus: bool = False  # the plugin only partitions the program, and CPU devices run that


class Doubt(Struct, tag=True):
    """Says that libtt may not partition an op as Tenstorrent's plugin does. It is sent before compiling."""

    op: str
    line: int
    split: bool  # one of its tensors may be split, so that even a program which compiles shows nothing


class Compiled(Struct, tag=True):
    """Says that the program compiled. It is sent at once, so the compiler is not blamed for a later crash."""

    seconds: float
    memory: Memory | None = None
    result_specs: tuple[Spec, ...] = ()
    refusal: Verdict | None = None  # if the account shows that it cannot fit, so that it is not run


class Finished(Struct, tag=True):
    """Says that the job is over, and how it went."""

    error: str | None = None  # the plugin's exception; the real cause is in the worker's output
    seconds: dict[str, float] = {}
    compared: Compared = Compared()
    unable: str = ""  # why it could not be run at all
    only_compiled: bool = False  # as the job asked


class SoFar(Struct, tag=True):
    """Gives the outcome that stands if no other comes. A crash from here on is not the program's fault."""

    compared: Compared


class Broken(Struct, tag=True):
    """Reports a fault of ttchop or the host, never of the program."""

    trace: str
