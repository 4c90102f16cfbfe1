"""The floor: import torch, torch-xla and the model's libraries, load the model, and run it once.

    python floor.py MODEL.py [--export]

With --export the pass is traced on the XLA device and turned into StableHLO, as the original's method does
in a new process for each module.
"""

import runpy
import sys

import torch
import torch_xla
from torch.utils._pytree import tree_leaves, tree_map

functions = runpy.run_path(sys.argv[1])
model, inputs = functions["load_model"]().eval(), functions["get_inputs"]()
exporting = "--export" in sys.argv
device = torch_xla.device() if exporting else "cpu"
model, inputs = model.to(device), tree_map(lambda tensor: tensor.to(device), inputs)
with torch.no_grad():
    result = model(**inputs) if isinstance(inputs, dict) else model(inputs)
if exporting:
    torch_xla.core.xla_model.get_stablehlo_bytecode(tree_leaves(result)[:1])
