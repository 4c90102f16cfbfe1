"""Gives an export's graphs their shardings. The export knows of no mesh, so it serves every machine."""

import dataclasses
from functools import cache

from msgspec.structs import replace

from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.results.visit import TestedGraph, Visit
from ttchop.errors import ToolError
from ttchop.frontends.messages import Exported, SpecsOfCall, SpecsOfResults
from ttchop.ir.shardings import LINES_ADDED, is_constraint, sharded_program, without_shardings
from ttchop.records.export import SplitGraph
from ttchop.records.machines import Mesh
from ttchop.records.sharding import NamedSpec, Spec
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop_cache import Store


def sharded_visit(visit: Visit, worker: LoadedModel, mesh: Mesh, store: Store) -> Visit:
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
        request = SpecsOfResults(_text(exported[index], store).decode(), sharded[index].program)
        found: list[Spec] = worker.ask(request, list[Spec])
        return found

    for graph in exported:
        given = [specs[place].spec if place in specs else () for place in graph.places]
        for argument, earlier, result in graph.handed_on:
            given[argument] = results_of(earlier)[result]
        sharded.append(_sharded(graph, given, mesh, store))
    return dataclasses.replace(visit, graphs=[TestedGraph(graph, []) for graph in sharded], specs=specs)


def on_one_chip(exported: Exported, store: Store) -> Exported:
    """Returns an export in which each of the model's sharding constraints is an identity, and is no op."""
    graphs = exported.export.graphs
    if not any(is_constraint(op.program) for graph in graphs for op in graph.ops):
        return exported

    def plain(graph: SplitGraph) -> SplitGraph:
        text = store.put_blob(without_shardings(_text(graph, store).decode()).encode())
        if text == graph.program.text:
            return graph
        ops = tuple(op for op in graph.ops if not is_constraint(op.program))
        return replace(
            graph, program=replace(graph.program, text=text, op=WHOLE_GRAPH, attributes=""), ops=ops
        )

    return replace(exported, export=replace(exported.export, graphs=tuple(map(plain, graphs))))


def _text(graph: SplitGraph, store: Store) -> bytes:
    text = store.get_blob(graph.program.text)
    if text is None:
        raise ToolError(f"a program vanished from the store at {store.root}; build again")
    return text


def _sharded(graph: SplitGraph, specs: list[Spec], mesh: Mesh, store: Store) -> SplitGraph:
    """Returns a graph for a mesh, given the specs of its arguments. Its text goes into the store."""
    program, text = sharded_program(graph.program, _text(graph, store), mesh, specs)
    store.put_blob(text)
    ops = tuple(replace(op, lines=tuple(line + LINES_ADDED for line in op.lines)) for op in graph.ops)
    return replace(graph, program=program, ops=ops)
