"""Fits an export to the chips of a build. The export knows of no mesh, so it serves every machine."""

import dataclasses
from functools import cache

from msgspec.structs import replace

from ttchop.engine.caches.export_cache import ExportCache
from ttchop.engine.caches.verdict_cache import text_of
from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.results.visit import TestedGraph, Visit
from ttchop.errors import InputError
from ttchop.frontends.messages import Exported, SpecsOfCall, SpecsOfResults
from ttchop.ir.shardings import LINES_ADDED, constraint_in, is_constraint, sharded_program, without_shardings
from ttchop.records.capture import Capture
from ttchop.records.dividing import meshes_that_do, uneven
from ttchop.records.export import SplitGraph
from ttchop.records.machines import Mesh
from ttchop.records.sharding import NamedSpec, Sharding, Spec
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop_cache import Store


def new_visit(
    build: ModelBuild, capture: Capture, exports: ExportCache, index: int, above: Visit | None
) -> Visit:
    """Exports a call, and returns its visit before any test. Only a sharded one has its graphs yet."""
    exported, store = exports.export(index, above), build.session.store
    if not (sharding := capture.sharding):
        return Visit(index, capture.calls[index], _on_one_chip(exported, store), [], above)
    visit = Visit(index, capture.calls[index], exported, [], above)
    _check_constraints(visit, sharding, build.spec.options.machine or "")
    return _with_sharded_graphs(visit, exports.worker, sharding.mesh, store)


def _with_sharded_graphs(visit: Visit, worker: LoadedModel, mesh: Mesh, store: Store) -> Visit:
    """Returns a visit whose graphs are those of its export on a mesh, with no op to test alone.

    What one graph leaves on the chips comes to a later one as it is sharded there.
    """
    exported = visit.export.graphs
    specs: dict[int, NamedSpec] = (
        worker.ask(SpecsOfCall(visit.index), dict[int, NamedSpec]) if exported else {}
    )
    sharded: list[SplitGraph] = []

    @cache
    def results_of(index: int) -> list[Spec]:
        request = SpecsOfResults(text_of(exported[index].program, store).decode(), sharded[index].program)
        found: list[Spec] = worker.ask(request, list[Spec])
        return found

    for graph in exported:
        given = [specs[place].spec if place in specs else () for place in graph.places]
        for argument, earlier, result in graph.handed_on:
            given[argument] = results_of(earlier)[result]
        sharded.append(_sharded(graph, given, mesh, store))
    return dataclasses.replace(visit, graphs=[TestedGraph(graph, []) for graph in sharded], specs=specs)


def _check_constraints(visit: Visit, sharding: Sharding, machine: str) -> None:
    """Raises InputError if one of the model's constraints is on a dimension that the mesh does not divide."""
    found = [op for graph in visit.export.graphs for op in graph.ops if is_constraint(op.program)]

    def problem(mesh: Mesh) -> str | None:
        for op in found:
            name = f"a tensor with a sharding constraint in {visit.origin(op.steps[0]).module}"
            spec = constraint_in(op.program.attributes)
            if said := uneven(name, op.program.outputs[0].shape, spec, mesh, sharding.axes):
                return said
        return None

    if said := problem(sharding.mesh):
        raise InputError(f"{said}\n{meshes_that_do(machine, lambda mesh: not problem(mesh))}")


def _on_one_chip(exported: Exported, store: Store) -> Exported:
    """Returns an export in which each of the model's sharding constraints is an identity, and is no op."""
    graphs = exported.export.graphs
    if not any(is_constraint(op.program) for graph in graphs for op in graph.ops):
        return exported

    def plain(graph: SplitGraph) -> SplitGraph:
        text = store.put_blob(without_shardings(text_of(graph.program, store).decode()).encode())
        if text == graph.program.text:
            return graph
        ops = tuple(op for op in graph.ops if not is_constraint(op.program))
        return replace(
            graph, program=replace(graph.program, text=text, op=WHOLE_GRAPH, attributes=""), ops=ops
        )

    return replace(exported, export=replace(exported.export, graphs=tuple(map(plain, graphs))))


def _sharded(graph: SplitGraph, specs: list[Spec], mesh: Mesh, store: Store) -> SplitGraph:
    """Returns a graph for a mesh, given the specs of its arguments. Its text goes into the store."""
    program, text = sharded_program(graph.program, text_of(graph.program, store), mesh, specs)
    store.put_blob(text)
    ops = tuple(replace(op, lines=tuple(line + LINES_ADDED for line in op.lines)) for op in graph.ops)
    return replace(graph, program=program, ops=ops)
