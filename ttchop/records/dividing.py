"""Says whether a tensor divides over a mesh, and on which meshes it would."""

from collections.abc import Callable, Sequence

from ttchop.records.machines import MACHINES, Mesh, mesh_text
from ttchop.records.sharding import Axes, Spec, spec_text, ways


def on_mesh(spec: Spec, mesh: Mesh) -> Spec:
    """Returns a spec without the axes of one chip."""
    kept = tuple(tuple(axis for axis in axes if mesh[axis] > 1) for axes in spec)
    return kept if any(kept) else ()


def uneven(name: str, shape: Sequence[int], spec: Spec, mesh: Mesh, axes: Axes) -> str | None:
    """Returns why a tensor cannot be split on a mesh, or None if it can."""
    for dimension, (size, some) in enumerate(zip(shape, spec, strict=False)):
        if size % (parts := ways(some, mesh)):
            return (
                f"{name} has the shape {tuple(shape)} and the spec {spec_text(spec, axes)}, but on the mesh "
                f"{mesh_text(mesh)} its dimension {dimension} does not divide into {parts} parts."
            )
    return None


def meshes_that_do(machine: str, does: Callable[[Mesh], bool]) -> str:
    """Returns a sentence that names the meshes which pass a check, on this machine and on the others."""
    found = {
        name: " or ".join(f"--mesh {mesh_text(mesh)}" for mesh in info.meshes if does(mesh))
        for name, info in MACHINES.items()
        if info.chips > 1
    }
    own = found.pop(machine)
    others = "".join(f"\n  --machine {name} {meshes}" for name, meshes in found.items() if meshes)
    here = f"On {machine}, {own} would do." if own else f"No mesh of {machine} would do."
    return f"{here} On other machines, these would:{others}" if others else f"{here} No other machine would."
