"""Ready-made TTIR and TTNN. No PJRT plugin takes them and our MLIR cannot read them, but the harness does."""

from ttchop.export.ir_files import read_file
from ttchop.ops.text import UnreadableError
from ttchop.records.export import SplitGraph
from ttchop.records.verdict import WHOLE_GRAPH, Program
from ttchop.targets.harness import first_op
from ttchop_cache import digest

NEEDS_HARNESS = (
    "TTIR and TTNN can be tested only with --harness CHECKOUT, a built checkout of tt-xla."
    " Without one, give the StableHLO that they were made from (shlo_*.mlir)."
)


def is_lowered_file(path: str) -> bool:
    try:
        return _lowered_at(read_file(path)) > 0
    except UnreadableError:
        return False


def whole_program(source: str | bytes, harness: bool, blobs: dict[str, bytes]) -> SplitGraph | None:
    """None for StableHLO. The harness does the splitting, so the graph has no ops of ours."""
    if not (line := _lowered_at(source)):
        return None
    if not harness:
        raise UnreadableError(NEEDS_HARNESS, line)
    text = str(source).encode()
    blobs[digest(text)] = text
    return SplitGraph(Program(digest(text), WHOLE_GRAPH, (), ()), ())


def _lowered_at(source: str | bytes) -> int:
    """The line of its first op, if that is past StableHLO. Else 0."""
    if isinstance(source, bytes):
        return 0
    stage, line = first_op(source)
    return 0 if stage == "stablehlo" else line
