"""The peer: makes a model, calls it once through torch.compile, and prints the bytes of its weights.

    python peer.py MODEL.py

It imports torch-xla, as a build must, and does only a part of a build's work: it makes no StableHLO, and
neither compiles nor runs anything for a card.
"""

import runpy
import sys

import torch
import torch_xla  # noqa: F401

functions = runpy.run_path(sys.argv[1])
model, inputs = functions["load_model"]().eval(), functions["get_inputs"]()
with torch.no_grad():
    torch.compile(model, backend="aot_eager")(*(inputs if isinstance(inputs, tuple) else [inputs]))
print(sum(tensor.nbytes for tensor in model.parameters()))
