"""Writes repro_torch.py, a script that makes one ATen call.

A record may come from anyone, so it gives the script only checked names and literals, never code.
"""

import keyword
import math
import re
from functools import reduce
from pathlib import Path

from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import Argument, AtenCall, Program, Tensor, byte_size
from ttchop.report.labels import exact_size
from ttchop.report.templating import render_template
from ttchop.text import one_line

_TEMPLATE = Path(__file__).with_name("repro_torch.py.jinja")
_NAME = re.compile(r"(aten|prims|torchvision)::(_?[a-z]\w*|__i?(?:and|or|xor|[lr]shift)__)", re.ASCII)
# A call that failed before it became an ATen op.
_FUNCTION = re.compile(
    r"(Tensor|torch|torch\.nn\.functional)\.([a-z]\w*|__(?:[gs]etitem|neg|invert|[gl][te]|eq|ne"
    r"|[ri]?(?:add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__)",
    re.ASCII,
)
_DEVICE_TYPE_NAME = re.compile(r"torch\.xla\.([A-Za-z0-9]+Tensor)")
_WORD = re.compile(r"_?[A-Za-z]\w*", re.ASCII)
# These read or write files, whose names would come from the record.
_FILE_OPS = re.compile(r"from_file|save|load|read_file|write_file")
# The module torch has more than tensor functions, so its own are called as the ATen ops of the same name.
_NAMESPACES = {"Tensor": ["Tensor"], "torch": ["ops", "aten"], "torch.nn.functional": ["nn", "functional"]}
_CONSTANT = re.compile(
    r"bool|bfloat16|u?int\d+|complex\d+|float\d+(_e\dm\d[a-z]*)?|q(u?int)\d+|strided|sparse_(coo|[cb]s[rc])"
    r"|contiguous_format|preserve_format|channels_last(_3d)?",
    re.ASCII,
)


class UnscriptableError(Exception):
    """The call cannot be written as a script. The message says why."""


def call_expression(call: AtenCall) -> tuple[str, list[Argument]]:
    """Returns the call as a Python expression of `device`, x0, x1 and so on, and the tensor for each x.

    Raises UnscriptableError if a name or an argument of the call is not safe to write.
    """
    function = reduce(_attribute, function_path(call), "torch")
    tensors: list[Argument] = []
    arguments = [_literal(argument, tensors) for argument in call.args]
    for key, argument in call.kwargs.items():
        value = _literal(argument, tensors)
        arguments.append(
            f"**{{{key!r}: {value}}}" if keyword.iskeyword(key) else f"{_checked_name(key)}={value}"
        )
    for tensor in tensors:
        _constant(tensor.dtype)
    if function.startswith("torch.Tensor.") and call.args and call.args[0].kind == "tensor":
        function = arguments.pop(0) + function.removeprefix("torch.Tensor")  # dynamo takes only this form
    return f"{function}({', '.join(arguments)})", tensors


def function_path(call: AtenCall) -> list[str]:
    """Returns the attributes that lead from `torch` to what is called. Raises UnscriptableError if unsafe."""
    name = _NAME.fullmatch(call.name) or _FUNCTION.fullmatch(call.name)
    if not name or _FILE_OPS.fullmatch(name[2]):
        raise UnscriptableError(f"{call.name} is not one of PyTorch's own tensor ops")
    if name.re is _FUNCTION:
        return [*_NAMESPACES[name[1]], name[2]]
    return ["ops", name[1], name[2], _checked_name(call.overload or "default")]


def torch_script(analysis: Analysis, finding: Finding, call: AtenCall, program: Program | None) -> bytes:
    """Returns the script for a finding's ATen call, or raises UnscriptableError."""
    expression, tensors = call_expression(call)
    input_bytes = sum(byte_size(Tensor(one.shape, one.dtype)) for one in tensors)
    if input_bytes > analysis.options.host_budget:
        raise UnscriptableError(f"its inputs take {exact_size(input_bytes)}, which is beyond the host budget")
    output_bytes = sum(map(byte_size, program.outputs)) if program else 0
    front_end = analysis.front_end_info
    backend = front_end.backend_for_call(finding.info.stops_export)
    before_plugin = finding.info.on_host or finding.info.stops_export or finding.export_differs
    compile_options = {} if before_plugin else analysis.options.compile_options
    return render_template(
        _TEMPLATE,
        call_name=call.name,
        needs_torchvision=call.name.startswith("torchvision::"),
        seen=repr(one_line(f"{finding.kind}: {finding.message}", 400)),
        inputs=[f"({tuple(tensor.shape)!r}, {_constant(tensor.dtype)})" for tensor in tensors],
        parameters=", ".join(["device", *(f"x{number}" for number in range(len(tensors)))]),
        call=expression,
        compare=finding.info.wrong_numbers,
        backend=backend,
        plugin=front_end.opens_target or not before_plugin,
        mock=repr("wormhole_N150.yaml" if analysis.toolchain.arch == "wormhole" else "blackhole_P150.yaml"),
        options=repr(compile_options) if compile_options else None,
        too_big=input_bytes + output_bytes > analysis.options.host_budget,
    )


def _checked_name(name: str) -> str:
    if not _WORD.fullmatch(name):
        raise UnscriptableError(f"{name!r} is not a name")
    return name


def _attribute(owner: str, name: str) -> str:
    return f"getattr({owner}, {name!r})" if keyword.iskeyword(name) else f"{owner}.{name}"


def _constant(name: object) -> str:
    """Returns the source of a torch dtype, layout or memory format, after checking its name."""
    if not isinstance(name, str) or not _CONSTANT.fullmatch(name):
        raise UnscriptableError(f"{name!r} is no dtype, layout or memory format")
    return f"torch.{name}"


def _literal(argument: Argument, tensors: list[Argument]) -> str:
    """Returns the source of an argument. A tensor becomes a variable, and is appended to `tensors`."""
    match argument.kind:
        case "tensor":
            tensors.append(argument)
            return f"x{len(tensors) - 1}"
        case "list":
            return f"[{', '.join(_literal(item, tensors) for item in argument.items)}]"
        case "plain" if type_name := _DEVICE_TYPE_NAME.fullmatch(str(argument.value)):
            return f"torch.empty(0, dtype=torch.{type_name[1]}.dtype, device=device).type()"
        case "plain":
            return repr(argument.value)
        case "float":
            return _float(argument.value)
        case "torch":
            return _constant(argument.value)
        case "device":
            return "device"
        case "other":
            raise UnscriptableError("one of its arguments is an object that cannot be written as a literal")


def _float(text: object) -> str:
    try:
        value = float(str(text))
    except ValueError:
        raise UnscriptableError(f"{text!r} is not a number") from None
    return repr(value) if math.isfinite(value) else f'float("{value}")'
