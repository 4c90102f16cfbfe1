"""repro_torch.py: an ATen call as a script. A record gives only checked names and literals, never code."""

import keyword
import math
import re

from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import Argument, AtenCall, Program, Tensor, byte_size
from ttchop.report.html.templating import render
from ttchop.report.labels import size
from ttchop.text import one_line

_NAME = re.compile(r"(aten|prims|torchvision)::(_?[a-z]\w*|__i?(?:and|or|xor|[lr]shift)__)", re.ASCII)
_WORD = re.compile(r"_?[A-Za-z]\w*", re.ASCII)
# These read or write files, whose names would come from the record.
_NO_COMPUTATION = re.compile(r"from_file|save|load|read_file|write_file")
_CONSTANT = re.compile(
    r"bool|bfloat16|u?int\d+|complex\d+|float\d+(_e\dm\d[a-z]*)?|q(u?int)\d+|strided|sparse_(coo|[cb]s[rc])"
    r"|contiguous_format|preserve_format|channels_last(_3d)?",
    re.ASCII,
)


class Unwritable(Exception):
    """The call cannot be written as a script. The message says why."""


def written_call(call: AtenCall) -> tuple[str, list[Argument]]:
    """The call as an expression of `device`, x0, x1 and so on, with the tensors that these stand for."""
    name = _NAME.fullmatch(call.name)
    if not name or _NO_COMPUTATION.fullmatch(name[2]):
        raise Unwritable(f"{call.name} is not one of PyTorch's own tensor ops")
    function = _attribute(_attribute(f"torch.ops.{name[1]}", name[2]), _word(call.overload or "default"))
    tensors: list[Argument] = []
    arguments = [_literal(argument, tensors) for argument in call.args]
    for key, argument in call.kwargs.items():
        value = _literal(argument, tensors)
        arguments.append(f"**{{{key!r}: {value}}}" if keyword.iskeyword(key) else f"{_word(key)}={value}")
    for tensor in tensors:
        _constant(tensor.dtype)
    return f"{function}({', '.join(arguments)})", tensors


def torch_script(analysis: Analysis, finding: Finding, call: AtenCall, program: Program | None) -> bytes:
    expression, tensors = written_call(call)
    input_bytes = sum(byte_size(Tensor(one.shape, one.dtype)) for one in tensors)
    if input_bytes > analysis.options.host_budget:
        raise Unwritable(f"its inputs take {size(input_bytes)}, which is beyond the host budget")
    output_bytes = sum(map(byte_size, program.outputs)) if program else 0
    compiled = analysis.toolchain.front_end == "tt"
    before_plugin = finding.kind in ("cpu_fallback", "trace_error") or (
        finding.numbers is not None and finding.numbers.level == "export"
    )
    return render(
        "repro_torch.py.jinja",
        call_name=call.name,
        needs_torchvision=call.name.startswith("torchvision::"),
        seen=repr(one_line(f"{finding.kind}: {finding.message}", 400)),
        inputs=[f"({tuple(tensor.shape)!r}, {_constant(tensor.dtype)})" for tensor in tensors],
        parameters=", ".join(["device", *(f"x{number}" for number in range(len(tensors)))]),
        call=expression,
        compare=finding.kind == "mismatch",
        compiled=compiled,
        plugin=compiled or not before_plugin,
        mock=repr("wormhole_N150.yaml" if analysis.toolchain.arch == "wormhole" else "blackhole_P150.yaml"),
        options=analysis.options.compile_options
        and not before_plugin
        and repr(analysis.options.compile_options),
        too_big=input_bytes + output_bytes > analysis.options.host_budget,
    )


def _word(name: str) -> str:
    if not _WORD.fullmatch(name):
        raise Unwritable(f"{name!r} is not a name")
    return name


def _attribute(owner: str, name: str) -> str:
    return f"getattr({owner}, {name!r})" if keyword.iskeyword(name) else f"{owner}.{name}"


def _constant(name: object) -> str:
    if not isinstance(name, str) or not _CONSTANT.fullmatch(name):
        raise Unwritable(f"{name!r} is no dtype, layout or memory format")
    return f"torch.{name}"


def _literal(argument: Argument, tensors: list[Argument]) -> str:
    match argument.kind:
        case "tensor":
            tensors.append(argument)
            return f"x{len(tensors) - 1}"
        case "list":
            return f"[{', '.join(_literal(item, tensors) for item in argument.items)}]"
        case "plain":
            return repr(argument.value)
        case "float":
            return _float(argument.value)
        case "torch":
            return _constant(argument.value)
        case "device":
            return "device"
        case "other":
            raise Unwritable("one of its arguments is an object that cannot be written as a literal")


def _float(text: object) -> str:
    try:
        value = float(str(text))
    except ValueError:
        raise Unwritable(f"{text!r} is not a number") from None
    return repr(value) if math.isfinite(value) else f'float("{value}")'
