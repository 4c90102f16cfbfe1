"""Write what JAX makes of a few functions into the working folder, in each form that it has."""

from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

x = jnp.ones((32, 32))
layer = jax.jit(lambda weight, x: jax.nn.relu(x @ weight))
lowered = layer.lower(x, x)
Path("text.mlir").write_text(lowered.as_text())
Path("located.mlir").write_text(lowered.as_text(debug_info=True))
Path("portable.mlirbc").write_bytes(jax.export.export(layer)(x, x).mlir_module_serialized)
with open("bytecode.mlirbc", "wb") as file:
    lowered.compiler_ir().operation.write_bytecode(file)

rows = NamedSharding(Mesh(np.array(jax.devices()), ("chips",)), PartitionSpec("chips"))
sharded = jax.jit(
    lambda weight, x: jax.nn.relu(jax.lax.with_sharding_constraint(x @ weight, rows)), in_shardings=rows
)
Path("sharded.mlir").write_text(sharded.lower(x, x).as_text())
Path("sharded_portable.mlirbc").write_bytes(jax.export.export(sharded)(x, x).mlir_module_serialized)
