"""The layers that preceded the backend tt_moe, which are left out."""

from .left_out import left_out

A2aSparseMLP = left_out(f"{__name__}.A2aSparseMLP")
A2aSparseMLPWithSharedExperts = left_out(f"{__name__}.A2aSparseMLPWithSharedExperts")
DeepseekV3MoEToA2AAdapter = left_out(f"{__name__}.DeepseekV3MoEToA2AAdapter")
FusedExpertsWrapper = left_out(f"{__name__}.FusedExpertsWrapper")
SparseMLP = left_out(f"{__name__}.SparseMLP")
build_expert_mapping = left_out(f"{__name__}.build_expert_mapping")
create_a2a_from_deepseek_v3_moe = left_out(f"{__name__}.create_a2a_from_deepseek_v3_moe")
enable_sparse_mlp = left_out(f"{__name__}.enable_sparse_mlp")
get_moe_shard_specs = left_out(f"{__name__}.get_moe_shard_specs")
