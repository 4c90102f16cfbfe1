"""Adds a mesh and Shardy's annotations to a canonical program, as text, and takes them off again."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from ttchop.records.machines import Mesh
from ttchop.records.sharding import Spec
from ttchop.records.verdict import WHOLE_GRAPH, Program
from ttchop_cache import digest

# The model's own constraints. They name the mesh's axes by position, so an export holds for any mesh.
CONSTRAINT = "tt.sharding_constraint"
LINES_ADDED = 1  # above every op, for the mesh
_AXIS = "_axis_{}"

_ARGUMENT = re.compile(r"(%arg\d+: tensor<((?:[\d?]+x)*)(?:\w+|complex<\w+>)>)(?: \{([^{}]*)\})?")
_CONSTRAINT = re.compile(rf"stablehlo\.custom_call @{CONSTRAINT}\((%[\w#]+)\) (.*) : .* -> (.*)")
_DIMENSION = re.compile(r"\{([^{}]*)\}")
_OWN_CONSTRAINT = re.compile(r"sdy\.sharding_constraint (%[\w#]+) <.*> : (.*)")
_MESH = re.compile(r"^ *sdy\.mesh .*", re.M)
_ANNOTATION = re.compile(
    r" \{sdy\.sharding = #sdy\.sharding<[^<>]*>\}|sdy\.sharding = #sdy\.sharding<[^<>]*>, "
)


def sharded_program(
    program: Program, text: bytes, mesh: Mesh, specs: Sequence[Spec]
) -> tuple[Program, bytes]:
    """Returns a program for a mesh, and its text. It counts as a whole graph even if it has one op."""
    inputs = tuple(replace(tensor, spec=spec) for tensor, spec in zip(program.inputs, specs, strict=True))
    text = with_shardings(text.decode(), mesh, specs).encode()
    return replace(program, text=digest(text), op=WHOLE_GRAPH, inputs=inputs, mesh=mesh), text


def with_shardings(text: str, mesh: Mesh, specs: Sequence[Spec]) -> str:
    """Returns a program's text for a mesh, given a spec for each argument.

    Replicated arguments are annotated too, or the compiler would have the host distribute them.
    """
    module, signature, body = text.split("\n", 2)
    remaining = iter(specs)

    def annotated(argument: re.Match[str]) -> str:
        spec = next(remaining) or ((),) * argument[2].count("x")
        own = f"sdy.sharding = #sdy.sharding{sharding_text(spec)}"
        return f"{argument[1]} {{{', '.join(filter(None, [own, argument[3]]))}}}"

    def constrained(call: re.Match[str]) -> str:
        spec = tuple(tuple(axis for axis in some if mesh[axis] > 1) for some in constraint_in(call[2]))
        sharding = sharding_text(spec[:-1], spec[-1]) if "unreduced" in call[2] else sharding_text(spec)
        return f"sdy.sharding_constraint {call[1]} {sharding} : {call[3]}"

    signature = _ARGUMENT.sub(annotated, signature)
    assert next(remaining, None) is None, "each argument is a tensor"
    sizes = ", ".join(f'"{_AXIS.format(axis)}"={size}' for axis, size in enumerate(mesh))
    return f"{module}\n  sdy.mesh @mesh = <[{sizes}]>\n{signature}\n{_CONSTRAINT.sub(constrained, body)}"


def without_shardings(text: str) -> str:
    """Returns a program as one device computes it, with no mesh and no constraint. No line moves."""
    if CONSTRAINT not in text and "sdy." not in text:
        return text
    text = _CONSTRAINT.sub(r"stablehlo.reshape \1 : (\3) -> \3", _ANNOTATION.sub("", _MESH.sub("", text)))
    return _OWN_CONSTRAINT.sub(r"stablehlo.reshape \1 : (\2) -> \2", text)


def spec_in(sharding: str) -> Spec:
    """Returns the spec of one of Shardy's shardings on a mesh of `with_shardings`.

    A part of an axis, which a reshape can make, counts as the axis.
    """
    dimensions = _DIMENSION.findall(sharding.partition("[")[2].partition("]")[0])
    spec = tuple(tuple(map(int, re.findall(_AXIS.format(r"(\d)"), one))) for one in dimensions)
    return spec if any(spec) else ()


def constraint_in(attributes: str) -> Spec:
    """Returns the spec of a constraint, given its attributes. Any unreduced axes follow as one more entry."""
    groups = _DIMENSION.findall(attributes.partition("<@mesh, [")[2].partition(">")[0])
    return tuple(tuple(map(int, re.findall(r"mesh_idx_(\d)", group))) for group in groups)


def names_axes_by_position(constraint: str) -> bool:
    """Returns whether the attributes of a constraint hold for any mesh."""
    names = re.findall(r"\\22(.*?)\\22", constraint)  # within a string, so the quotes are escaped
    return "<@mesh, [" in constraint and set(names) <= {"mesh_idx_0", "mesh_idx_1"}


def is_constraint(program: Program) -> bool:
    """Returns whether a one-op program is a constraint. It is listed for its origin, and never tested."""
    return f'"{CONSTRAINT}"' in program.attributes


def sharding_text(spec: Spec, unreduced: tuple[int, ...] = ()) -> str:
    """Returns Shardy's sharding for a spec that has an entry for each dimension."""

    def group(axes: tuple[int, ...]) -> str:
        return "{" + ", ".join(f'"{_AXIS.format(axis)}"' for axis in axes) + "}"

    sums = f", unreduced={group(unreduced)}" if unreduced else ""
    return f"<@mesh, [{', '.join(map(group, spec))}]{sums}>"
