"""Parses, verifies and prints MLIR, and makes the process's one MLIR context."""

import importlib
import io
import re
from functools import cache
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from ttchop.ir.text import BYTECODE_MAGIC, UnreadableError


@cache
def context() -> Any:
    """Returns the process's one MLIR context, with every dialect that a program may use."""
    made = ir.Context()
    made.enable_multithreading(False)  # workers fork
    made.allow_unregistered_dialects = True  # for ttcore attributes
    registry = ir.DialectRegistry()
    try:
        upstream = importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext")
    except ImportError:  # its name in older releases
        upstream = importlib.import_module("jaxlib.mlir._mlir_libs.register_jax_dialects")
    upstream.register_dialects(registry)
    made.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(made)
    made.load_all_available_dialects()
    # Older releases load VHLO only when they deserialize something.
    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    stablehlo.deserialize_portable_artifact(made, empty)
    return made


def parse(source: str | bytes) -> Any:
    """Returns a verified module from text or bytecode, in StableHLO or its portable form VHLO."""
    try:
        module = ir.Module.parse(source, context())
        if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
            portable = source if source[:4] == BYTECODE_MAGIC else _bytecode(module)
            module = stablehlo.deserialize_portable_artifact(context(), portable)
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        place = re.search(r'"-":(\d+)', str(first.location)) if first else None
        raise UnreadableError(first.message if first else str(error), int(place[1]) if place else 0) from None
    except ValueError as error:
        raise UnreadableError(str(error)) from None
    return module


def _bytecode(module: Any) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def pretty(generic: str) -> str:
    """Verifies a program that ttchop printed in the generic syntax, and returns it in the usual one."""
    try:
        return str(parse(generic).operation.get_asm(enable_debug_info=False))
    except UnreadableError as error:
        raise RuntimeError(f"ttchop made an invalid program: {error}\n{generic[:4000]}") from None


def portable(text: str) -> bytes:
    """Returns a program as bytecode that torch-xla's older StableHLO can read."""
    return bytes(stablehlo.serialize_portable_artifact(parse(text), "1.8.0"))


def op_lines(text: str) -> list[int]:
    """Returns the line of each op in the first function of a program."""
    module = parse(text)
    body = module.body.operations[0].regions[0].blocks[0]
    return [line_of(str(op.location)) for op in body.operations]


def tuple_elements(tuple_type: str) -> list[str]:
    parsed = ir.TupleType(ir.Type.parse(tuple_type, context()))
    return [str(parsed.get_type(index)) for index in range(parsed.num_types)]


def line_of(location: str) -> int:
    """Returns the line in a location that the parser gave, or 0 for any other location."""
    found = re.match(r'loc\("-":(\d+)', location)
    return int(found[1]) if found else 0
