"""The table of methods. Each has a file of its name in `worker/`, which holds its code."""

from typing import Literal, NamedTuple

from ttchop.records.workaround import Candidate


class Method(NamedTuple):
    """One general way round a failure."""

    summary: str  # its fields are the candidate's `op` and its settings
    ops: tuple[str, ...] = ()  # the ATen ops that it is written for, if it is not for any op
    changes: Literal["an op", "the model", "the compiler"] = "an op"
    for_memory: bool = False  # it can only mend a lack of memory
    limit: str = ""  # what it does not keep of the original


_ALONG_FIRST_AXIS = (
    "convolution.default",
    "mm.default",
    "bmm.default",
    "avg_pool2d.default",
    "max_pool2d_with_indices.default",
    "upsample_nearest2d.default",
    "upsample_bilinear2d.default",
)

METHODS = {
    "shifted_maxima": Method("{op} as a scan of shifted comparisons", ("cummax.default", "cummin.default")),
    "sum_in_blocks": Method("{op} in blocks of 1,024", ("cumsum.default",), for_memory=True),
    "shifted_scan": Method(
        "{op} as a scan of shifted copies", ("cumsum.default", "cumprod.default", "logcumsumexp.default")
    ),
    "pooling_indices": Method(
        "{op} by comparing strided slices",
        ("max_pool2d_with_indices.default", "max_pool3d_with_indices.default"),
    ),
    "reshape_in_steps": Method(
        "{op} in steps that avoid a thin last axis",
        ("_unsafe_view.default", "view.default"),
        for_memory=True,
        limit="The result is a copy, so a later write to it does not reach the original.",
    ),
    "dense_grouped_matmul": Method(
        "{op} as a dense matmul with a mask",
        ("_grouped_mm.default",),
        limit="The work and the memory of this op grow with the number of groups.",
    ),
    "select_past_nan": Method("{op} as a comparison and a select", ("fmax.default", "fmin.default")),
    "gauss_jordan": Method(
        "{op} by Gauss-Jordan elimination",
        ("linalg_inv_ex.default",),
        limit="It takes matrices of up to 16 rows. A singular one gives Inf or NaN, and raises no error.",
    ),
    "in_chunks": Method("{op} in chunks of {ROWS} along the first axis", _ALONG_FIRST_AXIS, for_memory=True),
    "decomposition": Method("PyTorch's own decomposition of {op}"),
    "other_dtype": Method(
        "{op} in {USED} in place of {GIVEN}",
        limit="Other inputs may have values that this dtype cannot hold.",
    ),
    "dense_experts": Method(
        "Tenstorrent's dense experts "
        '(experts_implementation="tt_dense", after `import tt_torch.moe_backend`)',
        changes="the model",
        limit="Every expert computes every token.",
    ),
    "transformers_switch": Method(
        'transformers\' {PART}_implementation="{IMPLEMENTATION}"', changes="the model"
    ),
    "in_bfloat16": Method(
        "the whole model in bfloat16 (--dtype bfloat16)",
        changes="the model",
        limit="The model's results are bfloat16 too.",
    ),
    "compile_options": Method("the compile options {options}", changes="the compiler"),
}


def torch_op_of(op: str) -> str:
    """Returns an overload such as cummax.default as a finding names it: aten::cummax."""
    return f"aten::{op.partition('.')[0]}"


def summary_of(candidate: Candidate) -> str:
    """Describes a candidate in a few words. A saved run may have one that this release lacks."""
    options = " ".join(f"--option {name}={value}" for name, value in candidate.settings.items())
    fields = {"op": torch_op_of(candidate.op), "options": options}
    try:
        return METHODS[candidate.method].summary.format_map(candidate.settings | fields)
    except KeyError:
        return candidate.method
