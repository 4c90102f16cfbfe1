"""Makes one ATen call on the XLA device, for `ttchop replay`. It prints a kind and a message."""

import importlib
import sys
import traceback
from functools import reduce
from typing import Any

import msgspec
import torch
import torch_xla
from torch.utils._pytree import tree_leaves
from torch_xla import _XLAC

from ttchop.records.verdict import Argument, AtenCall
from ttchop.report.repro.torch_script import function_path


def _value(argument: Argument) -> Any:
    """Returns a value for a recorded argument. A tensor gets made-up contents, on the XLA device."""
    if argument.kind == "tensor":
        dtype = getattr(torch, argument.dtype)
        # Positive floats suit most ops, and 0 is an index into anything.
        made = torch.rand(argument.shape) + 1 if dtype.is_floating_point else torch.zeros(argument.shape)
        return made.to(dtype).to(torch_xla.device())
    if argument.kind == "list":
        return [_value(item) for item in argument.items]
    if argument.kind == "float":
        return float(str(argument.value))
    if argument.kind == "torch":
        return getattr(torch, str(argument.value))
    return torch_xla.device() if argument.kind == "device" else argument.value


def outcome(call: AtenCall) -> tuple[str, str]:
    """Makes the call, and returns a finding's kind or "exported", with a message.

    `call` must have passed `report.repro.torch_script.call_expression`, which checks the names in it.
    """
    if call.name.startswith("torchvision::"):
        importlib.import_module("torchvision")  # it registers the op
    op = reduce(getattr, function_path(call), torch)
    torch.manual_seed(0)
    _XLAC._set_xla_all_numbers_special_scalars(True)
    args = [_value(argument) for argument in call.args]
    kwargs = {name: _value(argument) for name, argument in call.kwargs.items()}
    _XLAC._clear_xla_counters()
    error = None
    try:
        results = [leaf for leaf in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(leaf) and leaf.is_xla]
        if results:
            _XLAC._get_xla_tensors_hlo(results)  # some calls fail only when they are lowered
    except Exception as raised:
        error = " ".join("".join(traceback.format_exception_only(raised)).split())
    if names := [name for name in _XLAC._get_executed_fallback_ops() if name != "aten::_local_scalar_dense"]:
        return "cpu_fallback", f"torch-xla computes {', '.join(names)} on the host"
    return ("trace_error", error) if error else ("exported", "")


if __name__ == "__main__":
    print(msgspec.json.encode(outcome(msgspec.json.decode(sys.stdin.read(), type=AtenCall))).decode())
