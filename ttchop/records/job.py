"""One test as it travels to a worker and back. Both carry their blobs, so a worker needs no store."""

from msgspec import Struct
from msgspec.structs import replace

from ttchop.records.depths import Depth
from ttchop.records.verdict import Program, Verdict
from ttchop_cache import digest
from ttchop_cache.digests import Digest


class Tolerance(Struct, frozen=True):
    """How far floats may differ from their reference."""

    pcc: float
    max_error: float | None


class Job(Struct, frozen=True, kw_only=True):
    """All that a runner is told of one test. The test key is made from the whole of it."""

    program: Program
    text: str
    depth: Depth
    timeout: float
    compile_options: dict[str, str] = {}
    tolerance: Tolerance | None = None  # None: do not look at the numbers
    sample: str | None = None  # a file of real inputs and PyTorch's results (ir/worker/input_values.py)
    host_budget: int | None = None  # it is not run if its TTNN shows that it needs more bytes on the host
    runs_only_if_crowded: bool = False  # else it is only compiled, and the `ttnn` wheel is to run it


class Result(Struct, frozen=True, kw_only=True):
    """A verdict with its blobs. One that is not `reusable` is reported, and never stored."""

    verdict: Verdict
    blobs: dict[Digest, bytes] = {}
    reusable: bool = True
    notice: str = ""  # for the user, about this machine and not about the program

    def with_files(self, files: dict[str, bytes]) -> "Result":
        """Returns it with these blobs, each named by a field of its verdict. Empty ones are left out."""
        names = {field: digest(data) for field, data in files.items() if data}
        verdict = replace(self.verdict, **names)
        blobs = self.blobs | {name: files[field] for field, name in names.items()}
        return replace(self, verdict=verdict, blobs={name: blobs[name] for name in verdict.blobs()})
