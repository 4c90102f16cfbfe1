"""The floor: import torch, torch-xla and the model's libraries, load the model, and run it once.

    python floor.py MODEL.py [--export]

With --export the pass is traced on the XLA device and turned into StableHLO, as the original's method does
in a new process for each module. It prints the bytes of the model's weights.
"""

import runpy
import sys

import torch
import torch_xla

functions = runpy.run_path(sys.argv[1])
model, inputs = functions["load_model"]().eval(), functions["get_inputs"]()
print(sum(tensor.nbytes for tensor in model.parameters() if not tensor.is_meta))
exporting = "--export" in sys.argv
device = torch_xla.device() if exporting else "cpu"
with torch.no_grad():
    result = model.to(device)({name: tensor.to(device) for name, tensor in inputs[0].items()})
if exporting:
    torch_xla.core.xla_model.get_stablehlo_bytecode([result])
