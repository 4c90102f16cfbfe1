"""The worker role for ready-made StableHLO. Each file stands where a module would."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.export import messages, ttir
from ttchop.export.ir_files import find_files, name_parts, read_file, too_large
from ttchop.export.messages import Exported, Setup
from ttchop.export.serving import export_apart, serve_requests
from ttchop.ops import mlir
from ttchop.ops.graph import Graph, Op
from ttchop.ops.reader import read_graphs
from ttchop.ops.split import Splitter
from ttchop.ops.text import without_locations
from ttchop.reads import files
from ttchop.records.capture import Call, Capture, Group, Node
from ttchop.records.export import Export, ExportError, Reads, Site, Step
from ttchop.records.manifest import Manifest
from ttchop.records.run import ROOT, Provenance, Signature, Snippet
from ttchop.records.verdict import Argument, AtenCall
from ttchop.workers.channel import Channel
from ttchop_cache import key_of

_TORCH_OP = re.compile(r"\baten__(\w+)")
_SHARDED = re.compile(r"sdy\.sharding|mhlo\.sharding|@Sharding")
_SHARDED_NOTE = "Sharding annotations were dropped: each graph was tested whole, on one chip."
_LONGEST_LINE = 400
_scratch: Path


def prepare(channel: Channel) -> None:
    global _scratch
    _scratch = Path(channel.receive(Setup).scratch)
    mlir.context()


def serve(channel: Channel) -> None:
    serve_requests(channel, Files)


class Files:
    def __init__(self, request: messages.Load) -> None:
        manifest = Manifest()
        self._paths, notes = find_files(request.spec.ir, manifest)
        self._shown = [os.path.relpath(path, request.folder) for path in self._paths]
        self._timeout = request.spec.options.export_timeout
        self._harness = bool(request.spec.options.harness)
        if not self._harness and all(map(ttir.is_lowered_file, self._paths)):
            raise InputError(f"{self._shown[0]}: {ttir.NEEDS_HARNESS}")
        nodes = {ROOT: Node(ROOT, None, "StableHLO", container=True)}
        calls, groups, digests = [], {}, {}
        copies: Counter[str] = Counter()
        for path, shown in zip(self._paths, self._shown, strict=True):
            manifest.stamps[path] = stamp = files.stamp(path)
            manifest.files[path] = state = stamp if too_large(path) else files.state(path)
            digests[shown] = state.removeprefix(files.CONTENT)
            name = _add_file(nodes, name_parts(shown))
            copies[state] += 1  # the calls of one key share their source lines, and two files must not
            parts = request.parts | {"content": state, "copy": str(copies[state])}
            calls.append(Call(name, key_of(parts), None, f"{shown}:1"))
            groups[key_of(parts)] = Group(parts, Signature())
        self.capture = Capture(
            nodes=tuple(nodes.values()),
            calls=tuple(calls),
            groups=groups,
            manifest=manifest,
            provenance=Provenance(files=digests),
            large_files=tuple(
                path for path, state in manifest.files.items() if state[0].isdigit() and not too_large(path)
            ),
            weightless=True,
            notes=tuple(notes),
        )

    def answer(self, request: messages.Request) -> object:
        if isinstance(request, messages.MakeExport):
            path = self._paths[request.call]
            try:
                made = export_apart(partial(_export, path, self._harness), _scratch, self._timeout)
            except ToolError as error:
                raise ToolError(f"{self._shown[request.call]}: {error}") from None
            # If it was edited since its key was made, the export must not be stored.
            read = Manifest(stamps={path: self.capture.manifest.stamps[path]})
            return replace(made, sources=self._sources(made.export, request.call), read=read)
        if isinstance(request, messages.CheckExport):
            return Exported(request.export, sources=self._sources(request.export, request.call))
        assert isinstance(request, messages.Quote)
        return {source: found for source in request.sources if (found := self._snippet(source))}

    def _sources(self, export: Export, call: int) -> tuple[str | None, ...]:
        return tuple(f"{self._shown[call]}:{step.site.line}" if step.site else None for step in export.steps)

    def _snippet(self, source: str) -> Snippet | None:
        shown, _, number = source.rpartition(":")
        try:
            data = read_file(self._paths[self._shown.index(shown)])
        except mlir.UnreadableError:
            return None
        if isinstance(data, bytes):
            return None
        first = max(1, int(number) - 2)
        return Snippet(
            first, tuple(line[:_LONGEST_LINE] for line in data.split("\n")[first - 1 : int(number) + 2])
        )


def _add_file(nodes: dict[str, Node], parts: list[str]) -> str:
    """Add a file's node, below those of its folders. Returns its path."""
    parent = ROOT
    for depth, part in enumerate(parts, 1):
        kind = "File" if depth == len(parts) else "Folder"
        path = wanted = part if parent == ROOT else f"{parent}.{part}"
        number = 1
        while path in nodes and not nodes[path].class_name == kind == "Folder":
            number += 1
            path = f"{wanted}_{number}"
        nodes.setdefault(path, Node(path, parent, kind, container=kind == "Folder"))
        parent = path
    return parent


def _read(source: str | bytes) -> tuple[list[Graph], dict[Op, str]]:
    """The graphs, in which an op's location is its line; and the location that the file gave each op."""
    plain = without_locations(source) if isinstance(source, str) else source
    graphs = located = list(read_graphs(mlir.parse(plain)).values())
    if not graphs:
        raise mlir.UnreadableError("it holds no function")
    for op in (op for graph in graphs for op in graph.ops):
        # Given a token as an argument, the plugin's compiler was seen to fill the machine's memory.
        if any("!stablehlo.token" in value.type for value in (*op.inputs(), *op.results)):
            raise mlir.UnreadableError(
                f"{op.name} needs a token, which no test can give", mlir.line_of(op.location)
            )
    if isinstance(source, str) and _TORCH_OP.search(source):
        located = list(read_graphs(mlir.parse(source)).values())
    pairs = (
        pair
        for one, twin in zip(graphs, located, strict=True)
        for pair in zip(one.ops, twin.ops, strict=True)
    )
    return graphs, {op: twin.location for op, twin in pairs}


def _export(path: str, harness: bool) -> Exported:
    steps = [Step()]
    blobs: dict[str, bytes] = {}

    def step_at(line: int, aten: AtenCall | None = None) -> int:
        steps.append(Step(site=Site("", line) if line else None, aten=aten))
        return len(steps) - 1

    def step_of(op: Op) -> int:
        named = _TORCH_OP.findall(locations[op])
        aten = AtenCall(f"aten::{named[-1]}", "default", (Argument("other"),)) if named else None
        return step_at(mlir.line_of(op.location) if isinstance(source, str) else 0, aten)

    reads = Reads(manifest=Manifest())
    try:
        source = read_file(path)
        if lowered := ttir.whole_program(source, harness, blobs):
            return Exported(Export(graphs=(lowered,), reads=reads), blobs)
        found, locations = _read(source)
        splitters = [Splitter(graph, blobs) for graph in found]
        graphs = tuple(splitter.split(step_of) for splitter in splitters if splitter.tested_ops())
    except mlir.UnreadableError as error:
        failure = ExportError(f"it cannot be read: {error}"[:1000], str(error)[:20_000], step_at(error.line))
        return Exported(Export(steps=tuple(steps), error=failure, reads=reads))
    shown = source if isinstance(source, str) else source.decode("latin-1")
    notes = (_SHARDED_NOTE,) if _SHARDED.search(shown) else ()
    return Exported(Export(graphs=graphs, steps=tuple(steps), notes=notes, reads=reads), blobs)
