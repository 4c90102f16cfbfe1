"""Describes an op's result as tt-xla's op-by-op harness does, for the tools that read its reports."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from ttchop.records.verdict import Tensor, Test


def tensor_descs(tensors: Iterable[Tensor]) -> str:
    """Returns tensors as the harness prints a list of its `TensorDesc`."""
    descs = (
        f"TensorDesc(shape={list(tensor.shape)}, data_type={tensor.dtype!r}, "
        "buffer_type=None, layout=None, grid_shape=None)"
        for tensor in tensors
    )
    return f"[{', '.join(descs)}]"


def op_properties(
    test: Test | None,
    model_name: str,
    *,
    op: str = "",
    torch_op: str | None = None,
    started: str | None = None,
    test_name: str | None = None,
    filepath: str | None = None,
) -> dict[str, str]:
    """Returns the fields of one `OpTest`, each as a string, and then three of ttchop's own.

    An op that is inconclusive, or was not tested (`test` is None, and `op` names it), is `skipped` and no
    `success`. `started` is an ISO time; the end is that plus the time the test took when it really ran.
    """
    verdict = test.verdict if test else None
    start = _time(started)
    took = timedelta(seconds=sum(verdict.seconds.values()) if verdict else 0)
    fields = {
        "github_job_id": None,
        "full_test_name": test_name,
        "test_start_ts": start and start.isoformat(),
        "test_end_ts": start and (start + took).isoformat(),
        "test_case_name": test_name and test_name.rpartition("::")[2],
        "filepath": filepath,
        "success": verdict is not None and verdict.kind is None,
        "skipped": verdict is None or (verdict.info is not None and not verdict.info.decided),
        "error_message": (verdict.message if verdict.kind else None) if verdict else "not tested",
        "config": None,
        "frontend": "tt-xla",
        "model_name": model_name,
        "op_kind": None,
        "op_name": test.program.op if test else op,
        "framework_op_name": torch_op,
        "inputs": tensor_descs(test.program.inputs if test else ()),
        "outputs": tensor_descs(test.program.outputs if test else ()),
        "op_params": (test.program.attributes or None) if test else None,
        "kind": verdict and verdict.kind,
        "stage": verdict and verdict.stage,
        "evidence": verdict and verdict.evidence,
    }
    return {name: str(value) for name, value in fields.items()}


def op_property(fields: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Returns the name and value under which pytest records an op's fields."""
    return f"OpTest model for: {fields['op_name']}", fields


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:
        return None
