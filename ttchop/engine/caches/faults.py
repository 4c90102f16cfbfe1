"""Marks an analysis in which the machine gave some tests no verdict."""

from msgspec.structs import replace

from ttchop.errors import TargetError, ToolError
from ttchop.records.run import MACHINE_FAILED, OUT_OF_TIME, Analysis
from ttchop.targets.diagnose import DISK_FULL

_MOST_NAMED = 5


def stops_every_test(error: ToolError) -> bool:
    """Returns whether it is no use to go on with the other tests after this error in one."""
    return isinstance(error, TargetError) or bool(DISK_FULL.search(str(error)))


def with_faults(analysis: Analysis, faults: list[str]) -> tuple[Analysis, str]:
    """Returns the unfinished analysis with the machine as its reason, and the model's error."""
    assert analysis.unfinished
    distinct = list(dict.fromkeys(faults))
    named = distinct[:_MOST_NAMED]
    if rest := len(distinct) - len(named):
        named.append(f"{rest:,} more faults are not shown.")
    marked = replace(
        analysis,
        complete=False,
        unfinished=replace(analysis.unfinished, machine_failed=True),
        notes=(*analysis.notes, *named),
        modules=tuple(
            replace(module, note=MACHINE_FAILED) if module.note == OUT_OF_TIME else module
            for module in analysis.modules
        ),
    )
    return marked, "\n".join(named)
