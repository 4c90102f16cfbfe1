"""Advice on a failure of a sharded graph: how its sharding may cause it, and what else to try."""

import re
from collections.abc import Iterator

from ttchop.records.machines import MACHINES, Mesh, mesh_text
from ttchop.records.run import Analysis, Finding
from ttchop.records.sharding import ways
from ttchop.records.verdict import Program
from ttchop.report.commands import on_machine, on_one_chip
from ttchop.report.fitting import suits
from ttchop.report.sharding import where_specs_go

# The size of a dimension, and the axes of the mesh that split it.
_Split = tuple[int, tuple[int, ...]]

_UNEVEN = {
    "number of output elements .* doesn't match": "A reshape cuts across the chips' parts of a dimension, as"
    " when attention heads do not divide over the chips.",
    "sdy.all_slice.* already bound|Could not apply propagated tensor shardings": "The compiler cannot spread"
    " a dimension over more chips than it has elements, as when there are fewer key-value heads than chips.",
}
_PERMUTE = re.compile("CollectivePermuteOp|collective_permute")


def sharding_hint(finding: Finding, program: Program, analysis: Analysis) -> tuple[str, str] | None:
    """Returns what a failure means and what to try, if the compiler's words show a sharding to cause it."""
    if not (sharding := analysis.sharding):
        return None
    where = where_specs_go(sharding)
    if finding.numbers and finding.numbers.level == "partition":
        return (
            "The compiler splits it over the chips wrongly: on CPUs it is right whole, and wrong in parts.",
            f"In {where}, leave the weights that lead to this op replicated, or split another dimension.",
        )
    if _PERMUTE.search(finding.message):
        return (
            "A tensor has to change its sharding by a collective_permute, which the compiler cannot lower."
            " That happens where tensors meet that have one dimension split over different axes.",
            f"In {where}, split that dimension over the same axis in each, or leave one of them replicated.",
        )
    meaning = next((text for words, text in _UNEVEN.items() if re.search(words, finding.message)), None)
    if meaning is None:
        return None
    splits = list(_splits(finding))
    for size, axes in splits:
        if size % (parts := ways(axes, sharding.mesh)):
            meaning += f" Here a dimension of {size:,} is split {parts} ways."
            break
    whole = f"replicate the weights on both sides of this op, such as all of an attention's, in {where}."
    if not (other := next(_narrower_meshes(splits, program, analysis), None)):
        return meaning, f"To keep that dimension whole, {whole}"
    command = on_machine(analysis, *other)
    return meaning, f"The mesh {mesh_text(other[1])} splits it fewer ways: run {command}. Or {whole}"


def one_chip_step(analysis: Analysis) -> str:
    """Says how to tell whether a sharded graph's failure has to do with its sharding."""
    return (
        "It may have nothing to do with the sharding, and may hide other failures. A build for one chip"
        f" tests each op alone, and lists all that fail: run {on_one_chip(analysis)}."
    )


def _splits(finding: Finding) -> Iterator[_Split]:
    """Yields the split dimensions of the tensors of a finding's op. Each axis counts only for its first."""
    for tensor in finding.shardings:
        taken: set[int] = set()
        for size, axes in zip(tensor.shape, tensor.spec, strict=False):
            if not taken.issuperset(axes):
                yield size, axes
            taken.update(axes)


def _narrower_meshes(
    splits: list[_Split], program: Program, analysis: Analysis
) -> Iterator[tuple[str, Mesh]]:
    """Yields each mesh that splits these dimensions evenly and fewer ways, with its machine.

    Those of the build's own machine come first, and then those of smaller ones with the same chip.
    """
    own = MACHINES.get(analysis.options.machine or "")
    if not (own and splits):
        return
    for name, info in reversed(MACHINES.items()):
        for mesh in info.meshes if info.arch == own.arch and 1 < info.chips <= own.chips else ():
            even = all(size % ways(axes, mesh) == 0 for size, axes in splits) and suits(program, mesh)
            if even and any(ways(axes, mesh) < ways(axes, program.mesh) for _, axes in splits):
                yield name, mesh
