"""Small StableHLO programs, each with a known fate on the mock card."""

from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.job import Job


def module(arguments, result, *lines):
    """A function of `%a0, %a1, ...` that returns `%r`."""
    signature = ", ".join(f"%a{n}: tensor<{type}>" for n, type in enumerate(arguments))
    body = "\n".join(lines)
    return f"func.func @main({signature}) -> tensor<{result}> {{\n{body}\nreturn %r : tensor<{result}>\n}}"


def elementwise(op, type, arity=1):
    operands = ", ".join(f"%a{n}" for n in range(arity))
    return module([type] * arity, type, f"%r = stablehlo.{op} {operands} : tensor<{type}>")


def convolution(input, weight, output):
    axes = ", ".join(map(str, range(input.count("x") - 2)))
    return module(
        [input, weight],
        output,
        f"%r = stablehlo.convolution(%a0, %a1) dim_numbers = [b, f, {axes}]x[o, i, {axes}]->[b, f, {axes}],"
        " window = {} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
        f" : (tensor<{input}>, tensor<{weight}>) -> tensor<{output}>",
    )


def job(source, depth="run", **fields):
    """The job for a program's whole graph, in canonical form."""
    blobs = {}
    program = Splitter(read_graphs(mlir.parse(source))["main"], blobs).split(lambda op: 0).program
    return Job(program=program, text=blobs[program.text].decode(), depth=depth, **{"timeout": 300} | fields)


ADD = elementwise("add", "32x32xf32", 2)
CHOLESKY = module(["4x4xf32"], "4x4xf32", "%r = stablehlo.cholesky %a0, lower = true : tensor<4x4xf32>")
# 64 GiB from two vectors.
OUTER_PRODUCT = module(
    ["131072x1xf32", "1x131072xf32"],
    "131072x131072xf32",
    "%r = stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0]"
    " : (tensor<131072x1xf32>, tensor<1x131072xf32>) -> tensor<131072x131072xf32>",
)
LARGE_CONVOLUTION = convolution("1x128x8x8xf32", "256x128x3x3xf32", "1x256x6x6xf32")
CONVOLUTION_3D = convolution("1x32x4x8x8xbf16", "32x32x2x2x2xbf16", "1x32x3x7x7xbf16")
# One row that is wider than a core's memory.
WIDE_CONCATENATION = module(
    ["1x1000001xf32"] * 2,
    "1x2000002xf32",
    "%r = stablehlo.concatenate %a0, %a1, dim = 1"
    " : (tensor<1x1000001xf32>, tensor<1x1000001xf32>) -> tensor<1x2000002xf32>",
)
# The compiler takes it, and the runtime has no kernel for it.
INTEGER_ATTENTION = module(
    ["1x2x32x32xi32"] * 3,
    "1x2x32x32xi32",
    "%r = stablehlo.custom_call @tt.scaled_dot_product_attention(%a0, %a1, %a2) {mhlo.frontend_attributes ="
    ' {is_causal = "True", has_attention_mask = "False", has_attention_sink = "False"}}'
    f" : ({', '.join(['tensor<1x2x32x32xi32>'] * 3)}) -> tensor<1x2x32x32xi32>",
)
