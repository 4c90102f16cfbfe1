"""Becomes tests/op_by_op/op_by_op_test.py. It records the properties that tt-xla's does, and keeps its
habit of passing when it could not split a file or build an op."""

from pathlib import Path

from op_by_op_infra.workflow import execute, extract


def test_op_by_op(request, record_property):
    option = request.config.getoption
    ops, unread = [], []
    for path in Path(option("--folder")).glob(f"{option('--ir-file-prefix')}*.mlir"):
        try:
            ops += extract(path.read_text())
        except ValueError as error:
            unread.append({"model": "run", "file": str(path), "error": str(error)})
    record_property("total_ops_after_filtering", len(ops))
    record_property("extraction_failures", len(unread))
    if unread:
        record_property("extraction_failure_details", unread)
    results = list(execute(ops, option("--compile-only")))
    for name, error in results:
        fields = {"op_name": name, "success": str(error is None), "error_message": str(error)}
        record_property(f"OpTest model for: {name}", fields)
    failed = sum(error is not None for _, error in results)
    record_property("successful_operations", len(results) - failed)
    record_property("failed_operations", failed)
    assert not failed
