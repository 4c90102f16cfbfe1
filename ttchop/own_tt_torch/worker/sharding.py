"""Constraints on how a tensor is spread over several chips, which are left out."""

from .left_out import left_out

sharding_constraint_hook = left_out(f"{__name__}.sharding_constraint_hook")
sharding_constraint_tensor = left_out(f"{__name__}.sharding_constraint_tensor")
