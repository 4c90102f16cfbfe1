"""Converts between the original's tree of unique modules and the contents of unique_modules.json."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModuleNode:
    """One unique module in the tree, with its result once it has been tested."""

    module_id: str
    class_name: str
    module_path: str
    parent_path: str | None
    children: list["ModuleNode"] = field(default_factory=list)
    status: str | None = None
    failed_ops: list[dict[str, Any]] = field(default_factory=list)
    op_by_op_report_path: str | None = None


def build_module_tree(modules_data: dict[str, Any]) -> ModuleNode | None:
    """Returns the root of a tree with a node for each unique module, or None if no root is listed.

    Each node lies under its closest ancestor that has a node.
    """
    listed = [
        ModuleNode(entry["id"], entry["class_name"], entry["module_path"], entry.get("parent"))
        for entry in modules_data.get("modules", ())
    ]
    root = next((node for node in listed if node.parent_path is None), None)
    by_path = {node.module_path: node for node in reversed(listed)}  # a module may be called in several ways
    for node in listed:
        above = node.parent_path or ""
        while above and above not in by_path:
            above = above.rpartition(".")[0]
        if root and node is not root:
            by_path.get(above, root).children.append(node)
    return root


def update_modules_with_status(modules_data: dict[str, Any], root: ModuleNode) -> dict[str, Any]:
    """Copies each node's result into `modules_data`, and returns `modules_data`."""
    by_id = {node.module_id: node for node in nodes(root)} if root else {}
    for entry in modules_data.get("modules", ()):
        if node := by_id.get(entry["id"]):
            entry.update(
                status=node.status, failed_ops=node.failed_ops, op_by_op_report_path=node.op_by_op_report_path
            )
    return modules_data


def nodes(root: ModuleNode) -> Iterator[ModuleNode]:
    """Yields every node of a tree, parents first."""
    yield root
    for child in root.children:
        yield from nodes(child)
