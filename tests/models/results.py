"""These tests are about what is loaded, so they build in the quickest way and look at the root's call."""

from tests.workspace import QUICK

FLAGS = (*QUICK, "--front-end", "torch-xla", "--root-only")


def root_inputs(analysis):
    signature = next(unit for unit in analysis["units"] if "full_model" in unit["occurrences"])["signature"]
    return [" ".join(pair) for pair in zip(signature["input_shapes"], signature["input_dtypes"], strict=True)]
