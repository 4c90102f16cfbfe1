"""Small sharded programs around the ops whose rules libtt lacks. In a type, `/1` marks a split by axis 1."""

import re

from msgspec.structs import replace

from tests.targets.programs import job, module
from ttchop.ir.shardings import sharded_program

FIRST_LINE = 4  # of the ops


def sharded(arguments, result, *lines, functions="", mesh=(1, 2), depth="compile", **fields):
    """The job for a function of `%a0, %a1, ...` that returns `%r`."""
    whole = job(module(list(map(plain, arguments)), result, *lines) + functions, depth, **fields)
    specs = [
        tuple(tuple(map(int, size.split("/")[1:])) for size in one.split("x")[:-1]) if "/" in one else ()
        for one in arguments
    ]
    program, text = sharded_program(whole.program, whole.text.encode(), mesh, specs)
    return replace(whole, program=program, text=text.decode())


def plain(type):
    return re.sub(r"/\d", "", type)


def signature(arguments, results):
    operands, results = (", ".join(f"tensor<{plain(one)}>" for one in side) for side in (arguments, results))
    return f"({operands}) -> ({results})"


def names(arguments):
    return ", ".join(f"%a{number}" for number in range(len(arguments)))


def composite(name, attributes, arguments, result, body=None, **fields):
    """One composite. Without a `body` its decomposition gives zeros, which serves the compiler as well."""
    zeros = f"%r = stablehlo.constant dense<{'0' if 'i' in result else '0.0'}> : tensor<{result}>"
    decomposition = module(list(map(plain, arguments)), result, *body or [zeros])
    return sharded(
        arguments,
        result,
        f'%r = stablehlo.composite "tenstorrent.{name}" {names(arguments)} {{composite_attributes ='
        f" {{{attributes}}}, decomposition = @f}} : {signature(arguments, [result])}",
        functions=decomposition.replace("@main", "private @f"),
        **fields,
    )


def call(name, attributes, arguments, result, **fields):
    """One custom call, with its attributes as `tt_torch` gives them."""
    given = ", ".join(f'{key} = "{value}"' for key, value in attributes.items())
    return sharded(
        arguments,
        result,
        f"%r = stablehlo.custom_call @tt.{name}({names(arguments)}) {{api_version = 0 : i32,"
        f" mhlo.frontend_attributes = {{{given}}}}} : {signature(arguments, [result])}",
        **fields,
    )


def norm(input, weight, **fields):
    """An rms_norm whose decomposition only mixes what a norm mixes: it adds the row's sum."""
    whole = "tensor<4x64xbf16>"
    body = [
        "%z = stablehlo.constant dense<0.0> : tensor<bf16>",
        "%s = stablehlo.reduce(%a0 init: %z) applies stablehlo.add across dimensions = [1]"
        f" : ({whole}, tensor<bf16>) -> tensor<4xbf16>",
        f"%b = stablehlo.broadcast_in_dim %s, dims = [0] : (tensor<4xbf16>) -> {whole}",
        f"%w = stablehlo.broadcast_in_dim %a1, dims = [1] : (tensor<64xbf16>) -> {whole}",
        f"%m = stablehlo.add %a0, %b : {whole}",
        f"%r = stablehlo.multiply %m, %w : {whole}",
    ]
    attributes = "epsilon = 1.0e-5 : f32, normalized_shape = dense<64> : tensor<1xi64>"
    return composite("rms_norm", attributes, [input, weight], "4x64xbf16", body, **fields)


def embedding(table, **fields):
    return sharded(
        [table, "32xi32"],
        "32x64xbf16",
        '%r = "stablehlo.gather"(%a0, %a1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1],'
        " collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64:"
        f" 1, 64>}}> : {signature([table, '32xi32'], ['32x64xbf16'])}",
        **fields,
    )


def cache_write(cache, **fields):
    arguments = [cache, "1x1xi32", "2x4x1x32xbf16"]
    return sharded(
        arguments,
        plain(cache),
        '%r = "stablehlo.scatter"(%a0, %a1, %a2) <{scatter_dimension_numbers = #stablehlo.scatter<'
        "update_window_dims = [0, 1, 3], inserted_window_dims = [2], scatter_dims_to_operand_dims = [2],"
        " index_vector_dim = 1>}> ({ ^bb0(%old: tensor<bf16>, %new: tensor<bf16>):",
        f"stablehlo.return %new : tensor<bf16> }}) : {signature(arguments, [plain(cache)])}",
        **fields,
    )
