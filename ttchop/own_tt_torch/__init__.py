"""ttchop's own version of what models use from tt-xla's `tt_torch`, for where that is not installed.

`worker/` is imported only under the name `tt_torch` (frontends/worker/load/tt_helpers.py). It is part of the
model, as any library is: dynamo reads it, its calls are accounted for, and its errors are the model's.
"""

from ttchop.errors import ToolError

# The backend's own parts, and the tools around it. No model needs them.
ABSENT_MODULES = (
    *("backend", "codegen", "composite_ops", "fusion_providers", "serialization"),
    *("slice_bounds", "torch_overrides", "tt_lang", "utils"),
)


def refusal(name: str) -> ToolError:
    """Returns the error for a use of what is left out. As a ToolError, it never becomes a verdict."""
    return ToolError(
        f"{name} is not in ttchop's own version of tt_torch, which has what most models need. "
        "To use it, run ttchop where tt-xla's tt_torch is installed."
    )
