"""One test as it travels to a worker and back. Both carry their blobs, so a worker needs no store."""

from msgspec import Struct

from ttchop.records.options import Depth
from ttchop.records.verdict import Program, Verdict


class Tolerance(Struct, frozen=True):
    pcc: float
    max_error: float | None


class Job(Struct, frozen=True, kw_only=True):
    program: Program
    text: str
    depth: Depth
    timeout: float
    compile_options: dict[str, str] = {}
    tolerance: Tolerance | None = None  # None: do not look at the numbers
    sample: str | None = None  # a file of real inputs and PyTorch's results (ops/sample.py)


class Result(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    blobs: dict[str, bytes] = {}
    reusable: bool = True
