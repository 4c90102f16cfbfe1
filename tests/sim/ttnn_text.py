"""TTNN IR as the compiler prints it, for graphs of a few calls."""

import math

_HEAD = """\
#dram = #ttnn.buffer_type<dram>
#system_desc = #ttcore.system_desc<[], [{arch = <blackhole>, grid = 10x11}]>
#f32 = #ttnn.ttnn_layout<(d0, d1) -> (d0, d1), <1x1>, memref<1x1x!ttcore.tile<32x32, f32>, #dram>, <interleaved>>
#si32 = #ttnn.ttnn_layout<(d0, d1) -> (d0, d1), <1x1>, memref<1x1x!ttcore.tile<32x32, si32>, #dram>, <interleaved>>
"""  # noqa: E501
F32, I32 = "tensor<32x32xf32, #f32>", "tensor<32x32xsi32, #si32>"


def call(op, operands, attributes="", result=F32):
    """One call. Its operands are "arg0", or the number of an earlier call."""
    return op, [f"%{name}" for name in operands], f" <{{{attributes}}}>" if attributes else "", result


def graph(*calls):
    """A graph of one argument that returns its last call. Call N comes from line 10 + N of the StableHLO."""
    lines = [f"func.func @main(%arg0: {F32}) -> {calls[-1][-1]} {{"]
    for number, (op, operands, attributes, result) in enumerate(calls):
        types = ", ".join([F32] * len(operands))
        lines.append(
            f'  %{number} = "ttnn.{op}"({", ".join(operands)}){attributes} : ({types}) -> {result}'
            f' loc("-":{10 + number}:1)'
        )
    return _HEAD + "\n".join([*lines, f"  return %{len(calls) - 1} : {calls[-1][-1]}", "}"])


def tensor(type):
    """The TTNN type of a tensor in DRAM, such as "2x4xbf16". It is tiled unless it holds integers."""
    *shape, dtype = type.split("x")
    *outer, rows, columns = (1, *map(int, shape))
    if dtype[:2] in ("si", "ui"):
        stored = f"{math.prod(outer) * rows}x{columns}x{dtype}"
    else:
        stored = f"{math.prod(outer) * -(-rows // 32)}x{-(-columns // 32)}x!ttcore.tile<32x32, {dtype}>"
    return f"tensor<{type}, #ttnn.ttnn_layout<(d0) -> (d0), <1x1>, memref<{stored}, #dram>, <interleaved>>>"


def one_call(op, operands, result, attributes=""):
    """A graph of one call on its arguments. If the call has no result, the graph returns the first."""
    names, types = [f"%arg{n}" for n in range(len(operands))], list(map(tensor, operands))
    arguments = ", ".join(map(": ".join, zip(names, types, strict=True)))
    made = (
        f'"ttnn.{op}"({", ".join(names)}){f" <{{{attributes}}}>" * bool(attributes)} : ({", ".join(types)})'
    )
    returned = tensor(result or operands[0])
    body = f"%0 = {made} -> {returned}\n  return %0" if result else f"{made} -> ()\n  return %arg0"
    return f"{_HEAD}func.func @main({arguments}) -> {returned} {{\n  {body} : {returned}\n}}"
