"""Small programs for a mesh, each with the collectives that the compiler makes of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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
    computes: Callable  # the same with numpy
    ops: frozenset = frozenset()
    functions: str = ""

    def job(self, mesh, depth="fit", **fields):
        inputs = tuple(
            Tensor(shape, "bf16", spec=tuple(tuple(a for a in axes if mesh[a] > 1) for axes in spec))
            for shape, spec in self.arguments
        )
        signature = ", ".join(f"%arg{n}: {tensor(one.shape)}" for n, one in enumerate(inputs))
        result = tensor(self.result)
        head = ["module {", f"  func.func @main({signature}) -> {result} {{"]
        body = [f"    {line}" for line in (*self.lines, f"return %r : {result}")]
        whole = "\n".join([*head, *body, "  }", self.functions, "}"])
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
    return Sharded(list(zip((left, right), specs, strict=True)), result, lines, np.matmul, frozenset(ops))


def resharded(before, after, ops):
    """A matrix that is doubled, split in another way, and negated."""
    shape = (256, 256)
    lines = [
        f"%d = stablehlo.add %arg0, %arg0 : {tensor(shape)}",
        constraint("%b", "%d", before, shape),
        constraint("%c", "%b", after, shape),
        f"%r = stablehlo.negate %c : {tensor(shape)}",
    ]
    return Sharded([(shape, before)], shape, lines, lambda x: -2 * x, frozenset(ops))


def normed(rows, ops):
    """An RMS norm of rows that are split. The compiler replaces the composite whole, so any body serves."""
    shape = (1, rows, 256)
    types = f"{tensor(shape)}, {tensor([256])}"
    line = (
        '%r = stablehlo.composite "tenstorrent.rms_norm" %arg0, %arg1 {composite_attributes = {epsilon ='
        " 1.0e-05 : f32, normalized_shape = dense<256> : tensor<1xi64>}, decomposition = @body}"
        f" : ({types}) -> {tensor(shape)}"
    )
    body = (
        f"func.func private @body(%arg0: {tensor(shape)}, %arg1: {tensor([256])}) -> {tensor(shape)} {{\n"
        f"%0 = stablehlo.negate %arg0 : {tensor(shape)}\nreturn %0 : {tensor(shape)}\n}}"
    )

    def computes(x, weight):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weight

    arguments = [(shape, ((), (), (1,))), ((256,), ((1,),))]
    return Sharded(arguments, shape, [line], computes, frozenset(ops), body)


SUMMED = product((32, 1024, 256), [COLUMNS, ROWS], ["all_reduce"])
PROGRAMS = {
    "summed": SUMMED,
    "scattered": product((256, 1024, 256), [COLUMNS, ROWS], ["reduce_scatter"], then=ROWS),
    "gathered": resharded(ROWS, ((), ()), ["all_gather"]),
    "partitioned": resharded(((), ()), COLUMNS, ["mesh_partition"]),
    "turned": resharded(ROWS, COLUMNS, ["point_to_point"]),
    "on two axes": product((64, 1024, 256), [((), (0,)), ((0,), (1,))], ["all_reduce"]),
    "fused norm": normed(32, ["distributed_rms_norm", "create_global_semaphore"]),
    "norm in steps": normed(64, ["rms_norm_pre_all_gather", "all_gather"]),
    "replicated": product((32, 64, 32), [(), ()]),
}
