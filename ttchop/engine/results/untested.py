"""Gathers the ATen calls that no graph of a model holds, from the exports of its visits."""

from ttchop.engine.results.visit import Visit
from ttchop.records.capture import TreeNode
from ttchop.records.module_paths import ModulePath, absolute_path, is_within
from ttchop.records.run import Untested


def untested_calls(visits: list[Visit]) -> tuple[Untested, ...]:
    """Returns each untested call once. Where a module was visited itself, that visit speaks for it."""
    below: dict[Visit, set[ModulePath]] = {}
    for visit in visits:
        for above in visit.ancestors():
            below.setdefault(above, set()).add(visit.call.path)
    found = []
    for visit in visits:
        for call in visit.export.untested:
            origin = visit.origin(call.step)
            if not any(is_within(origin.module, path) for path in below.get(visit, ())):
                found.append(Untested(origin.module, call.torch_op, origin.source, call.reason))
    return tuple(dict.fromkeys(found))


def wholly_untested(nodes: tuple[TreeNode, ...], visits: list[Visit]) -> set[ModulePath]:
    """Returns the modules that have an untested call within them, and no op in any graph."""
    untested = {one.module for one in untested_calls(visits)}
    if not untested:
        return set()
    parents = {node.path: node.parent for node in nodes}

    def with_ancestors(paths: set[ModulePath]) -> set[ModulePath]:
        found: set[ModulePath] = set()
        path: ModulePath | None
        for path in paths:
            while path and path not in found:
                found.add(path)
                path = parents.get(path)
        return found

    tested = {
        absolute_path(visit.export.steps[step].module, visit.call.path)
        for visit in visits
        for graph in visit.export.graphs
        for op in graph.ops
        for step in op.steps
    }
    return with_ancestors(untested) - with_ancestors(tested)
