"""Makes a run's records of modules: one for each path, and one for each unique module."""

import re

from msgspec.structs import replace

from ttchop.engine.results.findings import Observation
from ttchop.engine.results.statuses import Statuses
from ttchop.engine.results.visit import TestedGraph, Visit
from ttchop.records.capture import Capture, TreeNode
from ttchop.records.machines import ONE_CHIP
from ttchop.records.module_paths import ModulePath
from ttchop.records.options import Options
from ttchop.records.run import Module, ModuleGraph, OpUse, Signature, UniqueModule
from ttchop_cache.digests import Digest, Key

# A path with one of its calls, or with None if it is never called.
_Member = tuple[TreeNode, int | None]


def module_records(
    capture: Capture, visits: list[Visit], observations: list[Observation], options: Options
) -> tuple[tuple[Module, ...], tuple[UniqueModule, ...]]:
    """Returns the records of a model's paths and of its unique modules, both in the order of its tree."""
    statuses = Statuses(capture, visits, observations, options)
    variants = _variants(visits)
    groups: dict[str, list[_Member]] = {}
    groups_at: dict[ModulePath, list[str]] = {}
    for node in capture.nodes:
        calls: list[int | None] = [*statuses.calls_at(node)] or [None]
        for index in calls:
            group = (
                _group_of_uncalled(node) if index is None else variants.get(index, capture.calls[index].key)
            )
            groups.setdefault(group, []).append((node, index))
            groups_at.setdefault(node.path, []).append(group)
    unique = {
        group: _unique_module(number, members, capture, statuses)
        for number, (group, members) in enumerate(groups.items())
    }
    modules = tuple(
        Module(
            path=node.path,
            parent=node.parent,
            class_name=node.class_name,
            container=node.container,
            status=statuses.paths[node.path].status,
            evidence=statuses.paths[node.path].evidence,
            units=tuple(dict.fromkeys(unique[group].id for group in groups_at[node.path])),
            note=statuses.paths[node.path].note,
        )
        for node in capture.nodes
    )
    return modules, tuple(unique.values())


def unit_id(number: int, path: str) -> str:
    """Returns a unique module's id, as in mod_004_conv1. It is safe as a file's name."""
    last = re.sub(r"\[(\d+)\]", r"_\1", path.rpartition(".")[2])
    name = re.sub(r"[^A-Za-z0-9_]", "", last)[:60]
    return f"mod_{number:03d}_{name}" if name else f"mod_{number:03d}"


def _variants(visits: list[Visit]) -> dict[int, str]:
    """Returns a group for each call whose export shows other ops than that of the first call with its key."""
    outcomes: dict[Key, list[object]] = {}
    found = {}
    for visit in visits:
        export, seen = visit.export, outcomes.setdefault(visit.call.key, [])
        programs = [graph.program for graph in export.graphs]
        outcome = programs, [one.torch_op for one in export.fallbacks], export.error and export.error.message
        if outcome not in seen:
            seen.append(outcome)
        if number := seen.index(outcome):
            found[visit.index] = f"{visit.call.key} {number}"
    return found


def _group_of_uncalled(node: TreeNode) -> str:
    """Returns what stands for the key of a module that is never called. No two containers are merged."""
    return f"{node.path if node.container else ''} {node.class_name} {node.parameters}"


def _unique_module(number: int, members: list[_Member], capture: Capture, statuses: Statuses) -> UniqueModule:
    node, index = members[0]
    visit = next((statuses.visits[call] for _, call in members if call in statuses.visits), None)
    tested_path = visit.call.path if visit else node.path
    standing = statuses.of_unique_module(members)
    unit = UniqueModule(
        id=unit_id(number, node.path),  # the first in the tree, whichever was tested
        key=Key(""),
        class_name=node.class_name,
        occurrences=tuple(dict.fromkeys([tested_path, *(member.path for member, _ in members)])),
        signature=Signature(parameters=node.parameters),
        status=standing.status,
        evidence=standing.evidence,
    )
    if index is not None:
        key = capture.calls[index].key
        aten = capture.groups[key].parts.get("aten")
        unit = replace(
            unit, key=key, signature=capture.groups[key].signature, aten=Digest(aten) if aten else None
        )
    return _with_export(unit, visit) if visit else unit


def _with_export(unit: UniqueModule, visit: Visit) -> UniqueModule:
    export = visit.export
    return replace(
        unit,
        graphs=tuple(_graph(visit, tested) for tested in visit.graphs),
        fallbacks=tuple(replace(visit.origin(one.step), torch_op=one.torch_op) for one in export.fallbacks),
        log=export.log,
        error=(export.error.trace or export.error.message) if export.error else None,
    )


def _graph(visit: Visit, tested: TestedGraph) -> ModuleGraph:
    keys = {one.op: one.key if one.verdict else None for one in tested.ops}
    # A sharded graph's ops have no tests of their own, and their origins say what to blame.
    listed = keys if tested.graph.program.mesh == ONE_CHIP else tested.graph.ops
    ops = (OpUse(keys.get(op), op.program.op, tuple(map(visit.origin, op.steps)), op.lines) for op in listed)
    return ModuleGraph(
        text=tested.graph.program.text,
        test=tested.key if tested.verdict else None,
        ops=tuple(ops),
        backward=tested.graph.backward,
        numbers=tested.verdict.levels if tested.verdict else (),
        together=tested.together,
    )
