"""A module's export, as stored under its module key. It holds no path of the module or the machine."""

from typing import Literal

from msgspec import Struct

from ttchop.records.manifest import Manifest
from ttchop.records.verdict import AtenCall, Program
from ttchop_cache.digests import Digest


class Site(Struct, frozen=True, omit_defaults=True):
    """A place in the source. In the user's code it is a syntax node, so it survives moved lines."""

    file: str
    line: int
    function: str = ""  # the digest of the function's syntax tree
    name: str = ""  # its qualified name
    node: int = 0


class Step(Struct, frozen=True, omit_defaults=True):
    """One ATen call of the export: what a group of StableHLO ops came from."""

    module: str = ""  # see relative_path
    site: Site | None = None
    aten: AtenCall | None = None


class SplitOp(Struct, frozen=True):
    """A one-op program, with each of its occurrences in the graph."""

    program: Program
    steps: tuple[int, ...]  # indexes into Export.steps
    lines: tuple[int, ...]


class SplitGraph(Struct, frozen=True, omit_defaults=True):
    program: Program
    ops: tuple[SplitOp, ...]
    backward: bool = False


class ExportError(Struct, frozen=True, omit_defaults=True):
    message: str
    trace: str
    step: int
    kind: Literal["trace_error", "timeout"] = "trace_error"
    backward: bool = False


class Fallback(Struct, frozen=True, omit_defaults=True):
    torch_op: str
    step: int
    backward: bool = False


class Reads(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the export used that the module key cannot hold, as the CPU pass may never have gone there."""

    names: dict[str, tuple[str, ...]] = {}  # Python module -> the names in its functions that ran
    functions: tuple[str, ...] = ()  # the user's functions that ran, as "module::Class.name"
    libraries: tuple[str, ...] = ()  # installed files whose code ran, relative to site-packages
    diverges: bool = False  # the user's code may have acted otherwise than on the CPU
    values: bool = False  # it read tensor values that the CPU pass did not
    state: dict[str, str] = {}  # what all those stood for: label -> digest
    manifest: Manifest
    folder: str | None = None  # the model's folder, if the manifest has paths


class Export(Struct, frozen=True, kw_only=True, omit_defaults=True):
    graphs: tuple[SplitGraph, ...] = ()
    steps: tuple[Step, ...] = (Step(),)  # the first stands for an unknown origin
    fallbacks: tuple[Fallback, ...] = ()
    error: ExportError | None = None
    log: Digest | None = None
    notes: tuple[str, ...] = ()
    reads: Reads | None = None  # None if unknown, and then the export is never reused

    def blobs(self) -> list[Digest]:
        named = [self.log]
        for graph in self.graphs:
            named += [graph.program.text, *(op.program.text for op in graph.ops)]
        return list(filter(None, dict.fromkeys(named)))
