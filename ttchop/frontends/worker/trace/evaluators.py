"""Computes a traced graph on the CPU, for the values that a model reads on the host."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch_xla import _XLAC

from ttchop.errors import ToolError
from ttchop.frontends.worker.code.tree import collecting_code
from ttchop.frontends.worker.tensors.key_text import dtype_name, tensor_bytes
from ttchop.ir.shardings import CONSTRAINT, without_shardings
from ttchop.ir.worker import mlir
from ttchop.ir.worker.input_values import Packed

# Takes a program in MLIR's generic syntax and its inputs, and gives its results on the CPU.
Evaluator = Callable[[str, list[Any]], list[Any]]
# torch-xla compiles a program anew for each run. Importing JAX takes as long as some dozen compilations.
_RUNS_ON_TORCH_XLA = 8


class TorchXlaEvaluator:
    """Runs programs on torch-xla's own device. One that keeps coming, as in a loop, goes to JAX."""

    def __init__(self) -> None:
        self._runs: Counter[str] = Counter()

    def __call__(self, program: str, inputs: list[Any]) -> list[Any]:
        program = _for_the_host(program)
        self._runs[program] += 1
        if self._runs[program] > _RUNS_ON_TORCH_XLA:
            return evaluate_with_jax(program, inputs)
        portable, detached = mlir.portable(program), [one.detach() for one in inputs]
        _XLAC._set_allow_execution(True)
        try:
            return [one.cpu() for one in _XLAC._run_stablehlo(portable, detached)]
        finally:
            _XLAC._set_allow_execution(False)


def evaluate_with_jax(program: str, inputs: list[Any]) -> list[Any]:
    """Runs a program on JAX's CPU backend, which compiles it only once."""
    program = _for_the_host(program)
    with collecting_code(None):
        results = _host().run(_compiled(program), [packed(one).array() for one in inputs], fetch=True)
    flat = (torch.from_numpy(array.reshape(-1).view("uint8")) for array in results)
    return [
        data.view(getattr(torch, array.dtype.name)).reshape(array.shape)
        for data, array in zip(flat, results, strict=True)
    ]


def _for_the_host(program: str) -> str:
    """Returns a program without its sharding constraints. Raises ToolError for any other op of tt_torch."""
    if CONSTRAINT in program:
        program = without_shardings(mlir.pretty(program))
    if found := re.search(r'(?:"call_target_name" = "|custom_call @)tt\.(\w+)', program):
        raise ToolError(
            f"ttchop needs a value that follows from torch.ops.tt.{found[1]}, and cannot compute that op on "
            "the host. Keep such values within one graph: read none of them with .item() or the like."
        )
    return program


def packed(tensor: Any) -> Packed:
    return Packed(dtype_name(tensor), tuple(tensor.shape), tensor_bytes(tensor))


@cache
def _compiled(program: str) -> Any:
    return _host().compile(mlir.pretty(program), {})


@cache
def _host() -> Any:
    import jax  # here, as most exports do without it

    from ttchop.targets.pjrt.worker.client import Host

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    return Host()
