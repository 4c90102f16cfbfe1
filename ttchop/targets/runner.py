"""The interface of a runner, which tries a job once. What is tried again is up to pools/retry.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from ttchop.errors import TargetError, ToolError
from ttchop.records.job import Job, Result, Tolerance
from ttchop.records.targets import Residence, Target
from ttchop.records.verdict import Program, Tensor
from ttchop.targets.servers import Servers
from ttchop_cache import Store, digest

_TILE = Tensor((32, 32), "bf16")
_CANARY_TEXT = """module {
  func.func @main(%arg0: tensor<32x32xbf16>, %arg1: tensor<32x32xbf16>) -> tensor<32x32xbf16> {
    %0 = stablehlo.add %arg0, %arg1 : tensor<32x32xbf16>
    return %0 : tensor<32x32xbf16>
  }
}
"""
# A program that any healthy toolchain passes. Wormhole's simulator would object to it in float32.
CANARY = Job(
    program=Program(digest(_CANARY_TEXT.encode()), "stablehlo.add", (_TILE, _TILE), (_TILE,)),
    text=_CANARY_TEXT,
    depth="run",
    timeout=300,
)
CANARY_TOLERANCE = Tolerance(0.99, None)

LONGEST_LOG = 1024**2


class MachineFaultError(ToolError):
    """The host or the card failed, which says nothing about the program."""


class NotOpenedError(MachineFaultError, TargetError):
    """The device did not open. Like any fault of the machine, that is tried once more."""

    def __init__(self, message: str, stuck: bool = False) -> None:
        super().__init__(message)
        self.stuck = stuck  # it gave no answer in time, or the runtime says that the chip gives none


class ServerSetup(NamedTuple):
    """What a backend is given to start a fork server."""

    target: Target
    folder: Path  # for its logs, and where its workers run
    kernels: Path
    environ: Mapping[str, str]
    runs: bool  # programs will be run
    residence: Residence | None  # where it may stay after the build


class RunnerSetup(NamedTuple):
    """What a backend is given to make the runner of one job slot."""

    target: Target
    servers: Servers
    runs: bool  # the pool was opened to run programs
    folder: Path  # the runner's own, to make and to empty as it likes
    scratch: Path  # the slot's own, which lasts as long as the pool
    kernels: Path
    server_environ: Mapping[str, str]
    slot_environ: Mapping[str, str]  # what this slot's workers add to the server's, such as their card
    store: Store  # it remembers the digests of files


class Runner(Protocol):
    """Gives jobs to a target's workers, one at a time."""

    @property
    def jobs_in_worker(self) -> int:
        """How many jobs the present worker has done, any of which may have left something behind."""

    def prepare(self, job: Job) -> None:
        """Gets ready for this job, without trying it."""

    def attempt(self, job: Job) -> Result:
        """Tries a job once. Raises MachineFaultError where there is no verdict."""

    def stop_worker(self, hung: bool = False) -> None:
        """Lets go of the device. The next job opens it again."""
