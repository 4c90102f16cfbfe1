"""The original's tree of unique modules, to and from the contents of unique_modules.json."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

ROOT_PATHS = ("full_model", "(root)", "")  # its revisions differ


@dataclass
class ModuleNode:
    module_id: str
    class_name: str
    module_path: str
    parent_path: str | None
    children: list["ModuleNode"] = field(default_factory=list)
    status: str | None = None
    failed_ops: list[dict[str, Any]] = field(default_factory=list)
    op_by_op_report_path: str | None = None


def build_module_tree(modules_data: dict[str, Any]) -> ModuleNode | None:
    """A node for each unique module, under its closest ancestor that has one. None without a root."""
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
    """Copy each node's result into `modules_data`, and return that."""
    by_id = {node.module_id: node for node in nodes(root)} if root else {}
    for entry in modules_data.get("modules", ()):
        if node := by_id.get(entry["id"]):
            entry.update(
                status=node.status, failed_ops=node.failed_ops, op_by_op_report_path=node.op_by_op_report_path
            )
    return modules_data


def nodes(root: ModuleNode) -> Iterator[ModuleNode]:
    yield root
    for child in root.children:
        yield from nodes(child)
