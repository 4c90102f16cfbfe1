"""The table of depths, which say how far a test goes, and the evidence that a pass can have."""

from typing import Literal, NamedTuple, get_args

# What a pass shows. `export_matched` involves no Tenstorrent kernel, and is not ranked against the others.
Evidence = Literal["compiled", "fits", "ran", "matched", "export_matched"]
RankedEvidence = Literal["compiled", "fits", "ran", "matched"]
EVIDENCE_ORDER: tuple[Evidence, ...] = get_args(RankedEvidence)

# The last step that a program completed.
Stage = Literal["stablehlo", "ttir", "ttnn", "compiled", "ran"]
STAGE_ORDER: tuple[Stage, ...] = get_args(Stage)

# Which step a comparison of numbers checks: PyTorch -> StableHLO, and from there to the program that the
# compiler has partitioned over chips, or to the device.
ComparisonLevel = Literal["export", "partition", "device"]

Depth = Literal["compile", "fit", "run"]


class DepthInfo(NamedTuple):
    """What a test does at one depth."""

    runs: bool  # the program is given to the runtime after it is compiled
    stage: Stage  # the stage that a pass completes
    evidence: Evidence  # that of a pass whose numbers are not compared
    builds_kernels: bool = False  # without kernels nothing can execute, so such a run needs the mock
    preceded_by: Depth | None = None  # a build tests the whole model at that depth first


DEPTHS: dict[Depth, DepthInfo] = {
    "compile": DepthInfo(runs=False, stage="compiled", evidence="compiled"),
    "fit": DepthInfo(runs=True, stage="ran", evidence="fits"),
    "run": DepthInfo(runs=True, stage="ran", evidence="ran", builds_kernels=True, preceded_by="fit"),
}


def skips_kernels(depth: Depth | None) -> bool:
    """Returns whether a test at this depth runs its program without building the kernels."""
    return depth is not None and DEPTHS[depth].runs and not DEPTHS[depth].builds_kernels


def got_through_compiler(stage: Stage) -> bool:
    """Returns whether a program that completed this stage was compiled."""
    return STAGE_ORDER.index(stage) >= STAGE_ORDER.index("compiled")


def weakest(evidence: list[Evidence]) -> Evidence | None:
    """Returns the weakest evidence of several passes, which is all that can be said of them together."""
    ranked = [level for level in EVIDENCE_ORDER if level in evidence]
    return ranked[0] if ranked else next(iter(evidence), None)


def reaches(have: Evidence | None, needs: Evidence | None) -> bool:
    """Returns whether the evidence `have` is at least as strong as `needs`. None is no evidence."""
    if have is None or needs is None:
        return needs is None
    if needs == "export_matched":
        return have in ("export_matched", "matched")
    return have != "export_matched" and EVIDENCE_ORDER.index(have) >= EVIDENCE_ORDER.index(needs)
