"""Writes the op graph of some IR as JSON or Graphviz source, and a run's programs for `build --dump`."""

from pathlib import Path
from typing import Any

import msgspec

from ttchop.errors import InputError
from ttchop.ir.op_graph import OpGraph, OpNode, parse_graph
from ttchop.records.run import Run
from ttchop.text import one_line
from ttchop_cache import Store


def graph_json(text: str) -> dict[str, Any]:
    """Returns the op graph of MLIR text or of a list of ATen calls, as {"format", "nodes", "edges"}."""
    graph: dict[str, Any] = msgspec.to_builtins(parse_graph(text))
    return graph


def graph_dot(graph: OpGraph, title: str) -> str:
    """Returns Graphviz source for a graph, with a box around each function."""
    functions: dict[tuple[str, str], list[OpNode]] = {}
    for node in graph.nodes:
        functions.setdefault((node.id.rpartition("n")[0], node.function), []).append(node)
    lines = [f"digraph {_quote(title)} {{", '  node [shape=box, style=rounded, fontname="monospace"];']
    for number, ((prefix, function), nodes) in enumerate(functions.items()):
        lines.append(f"  subgraph cluster_{number} {{\n    label={_quote(prefix + function)};")
        for node in nodes:
            name = ", ".join(node.results) if node.op == "input" else node.op
            label = _quote(name, f"@{node.symbol}" if node.symbol else "", node.type)
            shape = ", shape=ellipse" if node.op == "input" else ""
            lines.append(f"    {_quote(node.id)} [label={label}{shape}];")
        lines.append("  }")
    lines += [f"  {_quote(edge.source)} -> {_quote(edge.target)};" for edge in graph.edges]
    return "\n".join([*lines, "}"]) + "\n"


def _quote(*lines: str) -> str:
    """Returns a Graphviz string that shows each of `lines` that is not empty."""
    escaped = (one_line(line, 120).replace("\\", "\\\\").replace('"', '\\"') for line in lines if line)
    return '"' + "\\n".join(escaped) + '"'


def dump_programs(run: Run, store: Store, folder: Path) -> None:
    """Writes each program of a run as HASH.mlir, with its op graph as HASH.json."""
    tests = [test for model in run.models if model.analysis for test in model.analysis.tests.values()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in {test.program.text for test in tests}:
            if text := store.get_blob(name):
                (folder / f"{name}.mlir").write_bytes(text)
                (folder / f"{name}.json").write_bytes(msgspec.json.encode(graph_json(text.decode())))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
