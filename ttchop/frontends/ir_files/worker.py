"""The worker module for ready-made IR, in which each file takes the place of a module.

StableHLO is split into ops like any export. TTIR and TTNN are passed on whole, to a target that takes them. A
file's content is in its key, so a stored export has no other dependencies and is always valid.
"""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps import files
from ttchop.errors import InputError, ToolError
from ttchop.frontends import messages
from ttchop.frontends.ir_files.files import find_files, name_parts, read_file, too_large
from ttchop.frontends.messages import Exported, ModelWorkerSetup
from ttchop.frontends.worker.serving import export_in_subprocess, serve_requests
from ttchop.ir.text import UnreadableError, first_op, split_input, without_locations
from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.privacy.constants import holds_arrays
from ttchop.records.capture import Call, Capture, Group, TreeNode
from ttchop.records.export import Export, ExportError, ExportOrigin, Reads, Site, SplitGraph
from ttchop.records.manifest import Manifest
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import Provenance, Signature, Snippet
from ttchop.records.verdict import WHOLE_GRAPH, Argument, AtenCall, Program
from ttchop.records.vetted import OF_A_MODEL, Vetted, vetted
from ttchop.workers.channel import Channel
from ttchop_cache import digest, key_of
from ttchop_cache.digests import Digest

_TORCH_OP = re.compile(r"\baten__(\w+)")
_SHARDED = re.compile(r"sdy\.(?:sharding|all_|collective|reduce_scatter)|mhlo\.sharding|@Sharding")
_SHARDED_NOTE = "Sharding annotations were dropped: each graph was tested whole, on one chip."
_NEEDS_HARNESS = (
    "TTIR and TTNN can be tested only with --harness CHECKOUT, a built checkout of tt-xla."
    " Without one, give the StableHLO that they were made from (shlo_*.mlir)."
)
_LONGEST_LINE = 400


def prepare(channel: Channel) -> None:
    channel.receive(messages.ModelServerSetup)
    mlir.context()


def serve(channel: Channel) -> None:
    scratch = Path(channel.receive(ModelWorkerSetup).scratch)
    channel.send(None)
    serve_requests(channel, partial(IrFiles, scratch))


class IrFiles:
    """IR files as a loaded model: the folders are its containers, and each file is a module with one call."""

    def __init__(self, scratch: Path, request: messages.Load) -> None:
        self._scratch = scratch
        manifest = Manifest()
        self._paths, notes = find_files(request.spec.ir, manifest)
        self._shown = [os.path.relpath(path, request.folder) for path in self._paths]
        self._timeout = request.timeout
        self._takes_ttir = request.takes_ttir
        if not self._takes_ttir and all(map(_is_lowered_file, self._paths)):
            raise InputError(f"{self._shown[0]}: {_NEEDS_HARNESS}")
        nodes = {ROOT: TreeNode(ROOT, None, "StableHLO", container=True)}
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
                path
                for path, state in manifest.files.items()
                if files.is_file_stamp(state) and not too_large(path)
            ),
            weightless=True,
            vetted=OF_A_MODEL,
            notes=tuple(notes),
        )

    def answer(self, request: messages.Request) -> object:
        if isinstance(request, messages.MakeExport):
            path = self._paths[request.call]
            try:
                made = export_in_subprocess(
                    partial(_export, path, self._takes_ttir), self._scratch, self._timeout
                )
            except ToolError as error:
                raise ToolError(f"{self._shown[request.call]}: {error}") from None
            # If the file was edited since its key was made, the export must not be stored.
            read = Manifest(stamps={path: self.capture.manifest.stamps[path]})
            return replace(made, sources=self._sources(made.export, request.call), read=read)
        if isinstance(request, messages.CheckExport):
            return Exported(request.export, sources=self._sources(request.export, request.call))
        assert isinstance(request, messages.Quote)
        return {source: found for source in request.sources if (found := self._snippet(source))}

    def _sources(self, export: Export, call: int) -> tuple[str | None, ...]:
        """Returns the file:line of each of an export's origins."""
        return tuple(
            f"{self._shown[call]}:{origin.site.line}" if origin.site else None for origin in export.steps
        )

    def _snippet(self, source: str) -> Snippet | None:
        shown, _, number = source.rpartition(":")
        try:
            data = read_file(self._paths[self._shown.index(shown)])
        except UnreadableError:
            return None
        if isinstance(data, bytes):
            return None
        first = max(1, int(number) - 2)
        return Snippet(
            first, tuple(line[:_LONGEST_LINE] for line in data.split("\n")[first - 1 : int(number) + 2])
        )


def _add_file(nodes: dict[ModulePath, TreeNode], parts: list[str]) -> ModulePath:
    """Adds a file's node, below those of its folders, and returns its path. A taken path gets a number."""
    parent = ROOT
    for depth, part in enumerate(parts, 1):
        kind = "File" if depth == len(parts) else "Folder"
        path = wanted = ModulePath(part if parent == ROOT else f"{parent}.{part}")
        number = 1
        while path in nodes and not nodes[path].class_name == kind == "Folder":
            number += 1
            path = ModulePath(f"{wanted}_{number}")
        nodes.setdefault(path, TreeNode(path, parent, kind, container=kind == "Folder"))
        parent = path
    return parent


def _export(path: str, takes_ttir: bool) -> Exported:
    """Returns a file's export, whose error says why if it cannot be read. This runs in a forked process."""
    origins = [ExportOrigin()]
    blobs: dict[Digest, bytes] = {}

    def add_origin(line: int, aten: AtenCall | None = None) -> int:
        origins.append(ExportOrigin(site=Site("", line) if line else None, aten=aten))
        return len(origins) - 1

    def origin_index(op: Op) -> int:
        named = _TORCH_OP.findall(locations[op])
        aten = AtenCall(f"aten::{named[-1]}", "default", (Argument("other"),)) if named else None
        return add_origin(mlir.line_of(op.location) if isinstance(source, str) else 0, aten)

    reads = Reads(manifest=Manifest())
    try:
        source = read_file(path)
        if lowered := _lowered_graph(source, takes_ttir, blobs):
            return Exported(Export(graphs=(lowered,), reads=reads, vetted=_vetted(blobs)), blobs)
        found, locations = _parse(source)
        splitters = [Splitter(graph, blobs) for graph in found]
        graphs = tuple(splitter.split(origin_index) for splitter in splitters if splitter.tested_ops())
    except UnreadableError as error:
        failure = ExportError(
            f"it cannot be read: {error}"[:1000], str(error)[:20_000], add_origin(error.line)
        )
        return Exported(Export(steps=tuple(origins), error=failure, reads=reads, vetted=vetted(errors=True)))
    shown = source if isinstance(source, str) else source.decode("latin-1")
    notes = (_SHARDED_NOTE,) if _SHARDED.search(shown) else ()
    export = Export(graphs=graphs, steps=tuple(origins), notes=notes, reads=reads, vetted=_vetted(blobs))
    return Exported(export, blobs)


def _vetted(programs: dict[Digest, bytes]) -> Vetted:
    """Returns what is vetted for a file's programs. An array among its constants may be a weight."""
    arrays = any(holds_arrays(text.decode(errors="replace")) for text in programs.values())
    return vetted(numbers=not arrays, errors=True)


def _parse(source: str | bytes) -> tuple[list[Graph], dict[Op, str]]:
    """Returns the graphs, with each op located by its line, and the location that the file gave each op."""
    plain = without_locations(source) if isinstance(source, str) else source
    graphs = located = _read(plain)
    if not graphs:
        raise UnreadableError("it holds no function")
    for op in (op for graph in graphs for op in graph.ops):
        # Given a token as an argument, the plugin's compiler was seen to fill the machine's memory.
        if any("!stablehlo.token" in value.type for value in (*op.inputs(), *op.results)):
            raise UnreadableError(
                f"{op.name} needs a token, which no test can give", mlir.line_of(op.location)
            )
    if isinstance(source, str) and _TORCH_OP.search(source):
        located = _read(source)
    pairs = (
        pair
        for one, twin in zip(graphs, located, strict=True)
        for pair in zip(one.ops, twin.ops, strict=True)
    )
    return graphs, {op: twin.location for op, twin in pairs}


def _read(source: str | bytes) -> list[Graph]:
    """Returns the graphs of a file that is one module, or several for `--split-input-file`."""
    try:
        modules = [mlir.parse(source)]
    except UnreadableError:
        if isinstance(source, bytes) or len(parts := split_input(source)) == 1:
            raise
        modules = list(map(mlir.parse, parts))
    return [graph for module in modules for graph in read_graphs(module).values()]


def _is_lowered_file(path: str) -> bool:
    """Returns whether a file holds TTIR or TTNN."""
    try:
        return _first_lowered_line(read_file(path)) > 0
    except UnreadableError:
        return False


def _lowered_graph(source: str | bytes, takes_ttir: bool, blobs: dict[Digest, bytes]) -> SplitGraph | None:
    """Returns TTIR or TTNN as one whole program, or None for StableHLO.

    The harness does the splitting, so the graph lists no ops.
    """
    if not (line := _first_lowered_line(source)):
        return None
    if not takes_ttir:
        raise UnreadableError(_NEEDS_HARNESS, line)
    text = str(source).encode()
    blobs[digest(text)] = text
    return SplitGraph(Program(digest(text), WHOLE_GRAPH, inputs=(), outputs=()), ops=())


def _first_lowered_line(source: str | bytes) -> int:
    """Returns the line of the first op if that op is TTIR or TTNN, and else 0."""
    if isinstance(source, bytes):
        return 0
    stage, line = first_op(source)
    return 0 if stage == "stablehlo" else line
