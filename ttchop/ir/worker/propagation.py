"""Works out the sharding that reaches each value of a sharded program, with Shardy's own propagation.

The compiler writes no IR for a program that it refuses, so this is the only way to know what met at the op.
"""

import re

from jaxlib.mlir import passmanager

from ttchop.ir.shardings import spec_in
from ttchop.ir.text import without_markers
from ttchop.ir.worker import mlir
from ttchop.records.sharding import Spec

# Shardy sees through a call, and not through a composite.
_COMPOSITE = re.compile(r'stablehlo\.composite "[^"]*" ([^{]*) \{.*decomposition = (@\w+).*\} : \(')
_SHARDING = re.compile(r"<@mesh, \[[^\]]*\]")


def specs_by_line(text: str) -> dict[int, list[Spec]]:
    """Returns the specs of the results of each op that has any, by the op's line."""
    module = mlir.parse(_COMPOSITE.sub(r"func.call \2(\1) : (", without_markers(text)))
    passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)", mlir.context()).run(
        module.operation
    )
    main = next(op for op in module.body.operations if op.operation.name == "func.func")
    found = {}
    for op in main.regions[0].blocks[0].operations:
        for name in ("sdy.sharding", "out_shardings", "sharding"):  # of an op, a call and a constraint
            if name in op.attributes:
                specs = list(map(spec_in, _SHARDING.findall(str(op.attributes[name]))))
                found[mlir.line_of(str(op.location))] = specs
    return found
