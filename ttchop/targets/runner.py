"""What tries a job once: a PJRT worker, or tt-xla's harness."""

from typing import Protocol

from ttchop.errors import ToolError
from ttchop.records.job import Job, Result, Tolerance
from ttchop.records.verdict import Program, Tensor
from ttchop_cache import digest

_TILE = Tensor((32, 32), "f32")
_CANARY_TEXT = """module {
  func.func @main(%arg0: tensor<32x32xf32>, %arg1: tensor<32x32xf32>) -> tensor<32x32xf32> {
    %0 = stablehlo.add %arg0, %arg1 : tensor<32x32xf32>
    return %0 : tensor<32x32xf32>
  }
}
"""
# A program that any sound toolchain passes.
CANARY = Job(
    program=Program(digest(_CANARY_TEXT.encode()), "stablehlo.add", (_TILE, _TILE), (_TILE,)),
    text=_CANARY_TEXT,
    depth="run",
    timeout=300,
)
CANARY_TOLERANCE = Tolerance(0.99, None)


class MachineFaultError(ToolError):
    """The host or the card failed, which says nothing about the program."""


class Runner(Protocol):
    @property
    def used(self) -> bool:
        """Whether an earlier job may have left something behind."""

    def prepare(self, job: Job) -> None:
        """Get ready for this job, without trying it."""

    def attempt(self, job: Job) -> Result:
        """Raises MachineFaultError where there is no verdict."""

    def script(self, job: Job) -> bytes | None:
        """The program as TTNN calls in Python, if the toolchain can write them."""

    def stop_worker(self) -> None:
        """Let go of the device. The next job opens it again."""
