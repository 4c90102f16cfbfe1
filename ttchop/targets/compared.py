"""The outcome of comparing a program's numbers, and the verdict that follows from it on any target."""

from msgspec import Struct

from ttchop.records.depths import Evidence
from ttchop.records.targets import TargetInfo
from ttchop.records.verdict import Comparison, Program, Verdict

_STEPS = {
    "export": "PyTorch -> StableHLO",
    "partition": "the partitioner is at fault, as the StableHLO matches PyTorch until it is partitioned",
    "device": "StableHLO -> device",
}


class Compared(Struct, frozen=True):
    """The comparisons that were made of one run, in the order in which data flows."""

    levels: tuple[Comparison, ...] = ()
    first_bad_line: int | None = None
    no_reference: str = ""  # why there was nothing to compare with

    @property
    def blames_device(self) -> bool:
        """Whether the first comparison that failed is the device's."""
        return next((one.level for one in self.levels if not one.passed), None) == "device"


def verdict_of_run(program: Program, target: TargetInfo, compared: Compared) -> Verdict:
    """Returns the verdict on a program that ran to its end."""
    levels = compared.levels
    if failed := next((level for level in levels if not level.passed), None):
        return Verdict(
            stage="ran",
            kind="mismatch",
            message=f"{_STEPS[failed.level]}: {failed.detail}",
            numbers=failed,
            levels=levels,
            first_bad_line=compared.first_bad_line,
        )
    evidence: Evidence | None
    if levels and not program.random:
        evidence = "matched" if target.tenstorrent_code else "export_matched"
    else:
        evidence = "ran" if target.tenstorrent_code else None
    numbers = levels[-1] if levels else None
    return Verdict(
        stage="ran", evidence=evidence, message=compared.no_reference, numbers=numbers, levels=levels
    )
