"""The package `tt_torch`. Importing it registers the ops of `torch.ops.tt`."""

import importlib
from typing import Any

from . import custom_ops as custom_ops
from . import expert_ops as expert_ops
from .left_out import left_out
from .sharding import sharding_constraint_hook as sharding_constraint_hook
from .sparse_mlp import A2aSparseMLP as A2aSparseMLP
from .sparse_mlp import SparseMLP as SparseMLP
from .sparse_mlp import enable_sparse_mlp as enable_sparse_mlp
from .tools import mark_module_user_inputs as mark_module_user_inputs
from .weight_dtype import apply_weight_dtype_overrides as apply_weight_dtype_overrides
from .weight_dtype import dump_weight_names as dump_weight_names
from .weight_dtype import remove_weight_dtype_overrides as remove_weight_dtype_overrides

_OF_EXPERTS = (
    *("TT_DENSE_EXPERTS_BACKEND_NAME", "TT_MOE_BACKEND_NAME", "register_tt_moe_backend"),
    *("tt_dense_experts_forward", "tt_experts_forward", "get_tt_moe_shard_specs"),
)
_LEFT_OUT = (
    *("codegen_cpp", "codegen_py", "save_system_descriptor_to_disk", "tt_lang_operation"),
    *("parse_compiled_artifacts_from_cache", "parse_compiled_artifacts_from_cache_to_disk"),
)


def __getattr__(name: str) -> Any:
    if name in _OF_EXPERTS:  # these need transformers, which the rest does not
        return getattr(importlib.import_module(".moe_backend", __name__), name)
    if name in _LEFT_OUT:
        return left_out(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
