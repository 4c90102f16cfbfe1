"""Small programs for a mesh, each with the collectives that the compiler makes of it."""

from typing import NamedTuple

from ttchop.ir.shardings import with_shardings
from ttchop.records.job import Job
from ttchop.records.verdict import WHOLE_GRAPH, Program, Tensor
from ttchop_cache import digest

ROWS, COLUMNS = ((1,), ()), ((), (1,))  # the specs of a matrix that the mesh's second axis splits
FIRST_LINE = 4  # of the ops


def tensor(shape):
    return f"tensor<{'x'.join(map(str, shape))}xbf16>"


class Sharded(NamedTuple):
    """A function of `%arg0, %arg1, ...` that returns `%r`."""

    arguments: list  # each one's shape and spec
    result: tuple
    lines: list
    ops: frozenset = frozenset()

    def job(self, mesh, depth="fit", **fields):
        inputs = tuple(
            Tensor(shape, "bf16", spec=tuple(tuple(a for a in axes if mesh[a] > 1) for axes in spec))
            for shape, spec in self.arguments
        )
        signature = ", ".join(f"%arg{n}: {tensor(one.shape)}" for n, one in enumerate(inputs))
        result = tensor(self.result)
        head = ["module {", f"func.func @main({signature}) -> {result} {{"]
        whole = "\n".join([*head, *self.lines, f"return %r : {result}", "}", "}"])
        text = with_shardings(whole, mesh, [one.spec for one in inputs])
        outputs = (Tensor(self.result, "bf16"),)
        program = Program(digest(text.encode()), WHOLE_GRAPH, inputs, outputs, mesh=mesh)
        return Job(program=program, text=text, depth=depth, **{"timeout": 300} | fields)


def constraint(name, operand, spec, shape):
    dimensions = ", ".join("{" + ", ".join(f'"_axis_{axis}"' for axis in axes) + "}" for axes in spec)
    return f"{name} = sdy.sharding_constraint {operand} <@mesh, [{dimensions}]> : {tensor(shape)}"


def product(sizes, specs, ops=(), then=None):
    """A matrix product of these rows, inner size and columns, whose result may `then` be split."""
    rows, inner, columns = sizes
    left, right, result = (rows, inner), (inner, columns), (rows, columns)
    lines = [
        f"{'%p' if then else '%r'} = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0]"
        f" : ({tensor(left)}, {tensor(right)}) -> {tensor(result)}",
        *([constraint("%r", "%p", then, result)] if then else []),
    ]
    return Sharded(list(zip((left, right), specs, strict=True)), result, lines, frozenset(ops))


def resharded(before, after, ops):
    """A matrix that is doubled, split in another way, and negated."""
    shape = (256, 256)
    lines = [
        f"%d = stablehlo.add %arg0, %arg0 : {tensor(shape)}",
        constraint("%b", "%d", before, shape),
        constraint("%c", "%b", after, shape),
        f"%r = stablehlo.negate %c : {tensor(shape)}",
    ]
    return Sharded([(shape, before)], shape, lines, frozenset(ops))


SUMMED = product((32, 1024, 256), [COLUMNS, ROWS], ["all_reduce"])
PROGRAMS = {
    "summed": SUMMED,
    "scattered": product((256, 1024, 256), [COLUMNS, ROWS], ["reduce_scatter"], then=ROWS),
    "gathered": resharded(ROWS, ((), ()), ["all_gather"]),
    "partitioned": resharded(((), ()), COLUMNS, ["mesh_partition"]),
    "turned": resharded(ROWS, COLUMNS, ["point_to_point"]),
    "on two axes": product((64, 1024, 256), [((), (0,)), ((0,), (1,))], ["all_reduce"]),
    "replicated": product((32, 64, 32), [(), ()]),
}
