"""Reads the program that the compiler has partitioned, which it writes at its stage `shlo_compiler`.

All of `main` is then one `sdy.manual_computation`, whose body is what each chip computes.
"""

import re

from ttchop.records.sharding import Spec
from ttchop.records.verdict import Program

STAGE = "shlo_compiler"

_AXES = re.compile(r"sdy\.mesh @\w+ = <\[(.*?)\]")
_COMPUTATION = re.compile(
    r"(%\w+)(?::\d+)? = sdy\.manual_computation\(.*? out_shardings=\[(.*?)\] manual_axes"
)
_SHARDING = re.compile(r"<@\w+, \[(.*?)\]")
_RETURN = re.compile(r"^    return ([^:]*)", re.M)


def result_specs(partitioned: str, program: Program) -> tuple[Spec, ...]:
    """Returns how each result of a program is split over its mesh."""
    specs = {f"%arg{number}": tensor.spec for number, tensor in enumerate(program.inputs)}
    if computation := _COMPUTATION.search(partitioned):
        for number, spec in enumerate(specs_in(computation[2], partitioned)):
            specs[f"{computation[1]}#{number}"] = spec
            specs.setdefault(computation[1], spec)
    returned = _RETURN.search(partitioned)
    names = re.findall(r"%[\w#]+", returned[1]) if returned else []
    if len(names) != len(program.outputs):
        raise ValueError("the compiler's partitioned program does not show how its results are split")
    return tuple(specs.get(name, ()) for name in names)


def specs_in(shardings: str, partitioned: str) -> list[Spec]:
    """Returns the specs of a list of shardings. Some releases rename the mesh's axes."""
    mesh = _AXES.search(partitioned)
    axes = re.findall(r'"([^"]*)"', mesh[1]) if mesh else []
    specs = [
        tuple(
            tuple(map(axes.index, re.findall(r'"([^"]*)"', one))) for one in re.findall(r"\{(.*?)\}", found)
        )
        for found in _SHARDING.findall(shardings)
    ]
    return [spec if any(spec) else () for spec in specs]
