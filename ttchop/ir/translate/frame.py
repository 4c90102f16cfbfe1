"""The parts that every script has, around its function `forward`."""

from typing import Literal

VALUES_FILE = "repro_ttnn.npz"
# In that file, this and a tensor's name give each chip's part of it, as a start and a stop on each axis.
PARTS = "parts_of_"

# Where a script's inputs come from. Only saved ones come with results to expect.
Inputs = Literal["saved", "seeded", "zeros", "allocated"]

HEAD = '''\
"""A TTNN graph as calls of `ttnn`. It needs ttnn and numpy alone, and exits with 1 if it shows a fault.

{where} {values}
"""

import os
import sys

os.environ.setdefault("TT_LOGGER_LEVEL", "error")  # read on import; else each core logs each call

import numpy as np
import ttnn

CORES = {cores}  # the columns and rows of the {arch} chip that it was compiled for
'''

ON_ONE_CHIP = "It runs on the first card, or on the simulator that TT_METAL_SIMULATOR names."
IN_LOCKSTEP = (
    "One chip makes each call for every chip of a {mesh} mesh in turn, and the host does the collectives.\n"
    + ON_ONE_CHIP
)
ON_A_MESH = (
    "It runs on a mesh of {mesh} chips: the machine's own, or those of the mock whose cluster descriptor\n"
    "TT_METAL_MOCK_CLUSTER_DESC_PATH names. Each chip is given the same values."
)

ABOUT_INPUTS: dict[Inputs, str] = {
    "saved": f"Its inputs and the\nresults to expect are in {VALUES_FILE}, beside it.",
    "seeded": "Its inputs are seeded\nvalues, and not the model's own, on which the numbers went wrong. "
    "It has no results to expect, so it exits\nwith 2. ttchop's --share-values gives a script that has both.",
    "zeros": "Its inputs are zeros,\nand its results are not compared.",
    "allocated": "Its inputs are zeros,\nor only allocated if they are large. Its results are not compared.",
}

OPEN_CHIP = """\
def open_device():
    if os.environ.get("TT_METAL_SIMULATOR"):
        os.environ.setdefault("TT_METAL_SLOW_DISPATCH_MODE", "1")
        os.environ.setdefault("TT_METAL_DISABLE_SFPLOADMACRO", "1")
        # The simulator would show more cores than a card, and split the work in another way.
        os.environ.setdefault("TT_METAL_CORE_GRID_OVERRIDE_TODEPRECATE", f"{CORES[0] - 1},{CORES[1] - 1}")
    for_traces = int(os.environ.get("TT_RUNTIME_TRACE_REGION_SIZE") or 0)
    return ttnn.open_device(device_id=0, l1_small_size=65536, trace_region_size=for_traces)
"""

OPEN_MESH = """\
def open_device():
    if os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH") and CORES == (8, 8):
        # Such a machine dispatches from its Ethernet cores. Its mock would keep a row of workers for that.
        os.environ.setdefault("TT_METAL_SLOW_DISPATCH_MODE", "1")
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    for_traces = int(os.environ.get("TT_RUNTIME_TRACE_REGION_SIZE") or 0)
    return ttnn.open_mesh_device(ttnn.MeshShape(*MESH), l1_small_size=65536, trace_region_size=for_traces)
"""

HELPERS = """\
def from_array(array, dtype, layout, device=None, memory_config=None):
    integers = {ttnn.int32: np.int32, ttnn.uint32: np.uint32, ttnn.uint16: np.uint16, ttnn.uint8: np.uint8}
    plain = np.array(array, order="C").astype(integers.get(dtype, np.float32))
    tensor = ttnn.Tensor(tensor=plain, data_type=dtype, layout=layout, preserve_nan_values=True)
    return ttnn.to_device(tensor, device, memory_config) if device else tensor


def to_array(tensor):
    tensor = ttnn.from_device(ttnn.get_device_tensors(tensor)[0])  # on a mesh, the first chip's
    if tensor.dtype in (ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b):
        tensor = ttnn.to_dtype(tensor, ttnn.float32)
    return np.array(tensor.to(ttnn.ROW_MAJOR_LAYOUT).to_numpy())
"""

_MAIN_WITH_VALUES = f'''\
def fault(want, got, least_pcc, largest_error):
    """Says how a result differs from the expected one, or returns None."""
    want, got = want.ravel(), got.ravel().astype(want.dtype)
    if want.dtype.kind == "f":
        # A mask's stand-in for minus infinity counts as infinite.
        want, got = (np.where(abs(x) > 1e30, np.copysign(np.inf, x), x).astype(float) for x in (want, got))
        finite = np.isfinite(want) & np.isfinite(got)
        wrong = ~finite & (want != got) & ~(np.isnan(want) & np.isnan(got))
    else:
        finite, wrong = np.zeros(want.shape, bool), want != got
    if wrong.any():
        at = wrong.argmax()
        return f"{{wrong.sum()}} of {{want.size}} values differ; the first is {{got[at]}}, not {{want[at]}}"
    if not finite.any():
        return None
    want, got = want[finite], got[finite]
    scale = abs(want).max() or 1.0
    error = abs(want - got).max() / scale
    pcc = 1.0 if np.ptp(want) <= 0.02 * scale else np.corrcoef(want, got)[0, 1] if np.ptp(got) else 0.0
    if pcc < least_pcc or error > largest_error:
        return f"PCC is {{pcc:.4f}}, and the largest error is {{error:.3g}} of the largest value"
    return None


def parts(saved, name):
    """Returns each chip's part of a saved tensor."""
    whole = saved[name]
    return [whole[tuple(slice(*ends) for ends in cut)] for cut in saved.get(f"{PARTS}{{name}}", [[]])]


def saved_inputs(saved):
    return [part for name in saved.files if name.startswith("input_") for part in parts(saved, name)]


def main():
    saved = np.load(os.path.join(os.path.dirname(os.path.abspath(__file__)), "{VALUES_FILE}"))
    device = open_device()
    results = [to_array(result) for result in forward(device, saved_inputs(saved))]
    ttnn.close_device(device)
    failed = False
    for number, largest_error in enumerate(saved["largest_errors"]):
        want = np.array(parts(saved, f"expected_{{number}}"))
        found = fault(want, np.array([results.pop(0) for _ in want]), saved["least_pcc"], largest_error)
        print(f"result {{number}}: MISMATCH: {{found}}" if found else f"result {{number}}: matches")
        failed |= bool(found)
    return int(failed)
'''

_MAIN_SEEDED = """\
def main():
    random = np.random.default_rng(0)  # an integer, which may be an index, is then 0
    device = open_device()
    results = [to_array(one) for one in forward(device, [random.random(shape) for shape in INPUT_SHAPES])]
    ttnn.close_device(device)
    for number, got in enumerate(results):
        print(f"result {number}: {got}")
    print("It ran on seeded values, and has no results to expect: it cannot tell whether these are right.")
    return 2
"""

_MAIN_WITHOUT_VALUES = """\
def main():
    device = open_device()
    results = forward(device, [np.zeros(shape, np.float32) for shape in INPUT_SHAPES])
    ttnn.synchronize_device(device)
    ttnn.close_device(device)
    print(f"It ran to its end, with {len(results)} results.")
    return 0
"""

MAIN: dict[Inputs, str] = {
    "saved": _MAIN_WITH_VALUES,
    "seeded": _MAIN_SEEDED,
    "zeros": _MAIN_WITHOUT_VALUES,
    "allocated": _MAIN_WITHOUT_VALUES,
}

END = """\
if __name__ == "__main__":
    sys.exit(main())
"""
