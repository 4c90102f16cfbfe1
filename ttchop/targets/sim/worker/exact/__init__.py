"""Computes TTNN ops with numpy, in float32 and without the chip's rounding.

No verdict rests on this. It is what each call of a script is held against, to find where a mismatch starts.
"""

from collections.abc import Sequence

import numpy as np

from ttchop.ir.translate.calls import ON_THE_HOST, named_operands
from ttchop.ir.translate.graph import Call
from ttchop.ir.translate.settings import dtype_of
from ttchop.ir.ttnn import TtnnTensor
from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact import attention, elementwise, layers, moves, windows
from ttchop.targets.sim.worker.exact.formula import Formula, Given

# These only store their operand in another form.
STORE = ("typecast", "to_layout", "to_memory_config", "to_device", "from_device", "assign")
# A prepared weight is left in its first form, which the convolutions here take.
PREPARE = (
    *(f"prepare_{op}_{operand}" for op in ("conv2d", "conv_transpose2d") for operand in ("weights", "bias")),
    "prepare_conv3d_weights",
)
UNPREDICTABLE = ("empty", "rand", "dropout", "sampling")

FORMULAS: dict[str, Formula] = {
    **dict.fromkeys((*STORE, *PREPARE), lambda given: given.x),
    **elementwise.FORMULAS,
    **moves.FORMULAS,
    **layers.FORMULAS,
    **windows.FORMULAS,
    **attention.FORMULAS,
}


def as_stored(array: object, tensor: TtnnTensor) -> Array:
    """Returns an array in a tensor's type of integer, or else as float32."""
    name = dtype_of(tensor).removeprefix("ttnn.")
    with np.errstate(all="ignore"):
        return (
            np.asarray(array).astype(np.int64).astype(name)
            if "int" in name
            else np.asarray(array, np.float32)
        )


def evaluate(call: Call, operands: Sequence[Array], on_device: Sequence[Array] = ()) -> list[Array] | None:
    """Returns a call's results and then the operands that it changes, or None if no formula gives them.

    Some results are padded to whole tiles, with any values. Those are taken from `on_device`, or are zeros.
    """
    if formula := call.attributes.get(ON_THE_HOST):  # ttchop's own code, from ir/translate/lockstep.py
        code = formula.format(*(f"operands[{number}]" for number in range(len(operands))))
        return [as_stored(eval(code, {"np": np, "operands": operands}), call.results[0].type)]
    if call.op not in FORMULAS:
        return None
    by_value = dict(zip(call.operands, operands, strict=True))
    named = {keyword: by_value[one] for keyword, one in named_operands(call).items()} if operands else {}
    with np.errstate(all="ignore"):
        made = FORMULAS[call.op](Given(call, list(operands), named))
    arrays = list(made) if isinstance(made, tuple) else [made]
    results = [as_stored(array, value.type) for array, value in zip(arrays, call.results, strict=False)]
    if call.op in attention.PADDED:
        whole = np.array(on_device[0]) if on_device else np.zeros(call.results[0].type.shape, np.float32)
        whole[tuple(map(slice, results[0].shape))] = results[0]
        results = [whole]
    return results + arrays[len(results) :]
