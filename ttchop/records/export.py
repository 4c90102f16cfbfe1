"""A module's export, as stored under its module key. It holds no path of the module or the machine."""

from typing import Literal

from msgspec import Struct

from ttchop.records.manifest import Manifest
from ttchop.records.verdict import AtenCall, Program
from ttchop.records.vetted import Vetted
from ttchop_cache.digests import Digest


class Site(Struct, frozen=True, omit_defaults=True):
    """A place in the source. In the user's code it is a syntax node, so it survives moved lines."""

    file: str
    line: int
    function: str = ""  # the digest of the function's syntax tree
    name: str = ""  # its qualified name
    node: int = 0  # an index into the function's syntax nodes


class ExportOrigin(Struct, frozen=True, omit_defaults=True):
    """Where some of an export's ops came from: a module, a place in the source and an ATen call."""

    module: str = ""  # see relative_path
    site: Site | None = None
    aten: AtenCall | None = None
    original: str = ""  # the op that the model called, if a decomposition or rewrite made `aten` of it

    @property
    def torch_op(self) -> str | None:
        return self.original or (self.aten.name if self.aten else None)


class SplitOp(Struct, frozen=True):
    """A one-op program, with each of its occurrences in the graph."""

    program: Program
    steps: tuple[int, ...]  # indexes into Export.steps
    lines: tuple[int, ...]  # in the text of the whole graph


class SplitGraph(Struct, frozen=True, omit_defaults=True):
    """One graph of an export: the program of the whole, and those of its ops."""

    program: Program
    ops: tuple[SplitOp, ...]
    backward: bool = False
    # For each argument, which of the call's own tensors it is, or None for one that the call made. The
    # numbers hold for all graphs of one export. Ready-made IR does not say.
    tensors: tuple[int | None, ...] | None = None
    holders: tuple[str | None, ...] = ()  # for each argument, the module that has it. See relative_path
    places: tuple[int | None, ...] = ()  # for each argument, its place among the call's tensors, if it is one
    # Each argument that an earlier graph left on the device: its place, that graph's index, and the result's.
    handed_on: tuple[tuple[int, int, int], ...] = ()
    cache: tuple[int, ...] = ()  # the numbers of those that are in the KV cache
    # The place and the number of each result that is a new tensor of that cache. Later graphs may take it.
    cache_results: tuple[tuple[int, int], ...] = ()


class ExportError(Struct, frozen=True, omit_defaults=True):
    """Why an export stopped. The graphs that were traced before then are kept."""

    message: str
    trace: str
    step: int  # an index into Export.steps
    kind: Literal["trace_error", "timeout"] = "trace_error"
    backward: bool = False


class Fallback(Struct, frozen=True, omit_defaults=True):
    """An ATen op that torch-xla would compute on the host."""

    torch_op: str
    step: int  # an index into Export.steps
    backward: bool = False


class UntestedCall(Struct, frozen=True):
    """An ATen call that computes, and is neither in one of the export's graphs nor a fallback."""

    torch_op: str
    step: int  # an index into Export.steps
    reason: str


class ExportBreak(Struct, frozen=True):
    """A graph break: a place at which one graph ends, and Python or the host takes over."""

    step: int  # an index into Export.steps
    reason: str


class Reads(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An export's dependencies that the module key cannot hold, as the run on the CPU may not reach them.

    frontends/worker/reuse/freshness.py has the rule by which they keep a stored export valid.
    """

    names: dict[str, tuple[str, ...]] = {}  # Python module -> the names in its functions that ran
    functions: tuple[str, ...] = ()  # the user's functions that ran, as "module::Class.name"
    imports: tuple[str, ...] = ()  # the top-level Python modules that it looked for
    tensors: tuple[int, ...] = ()  # the call's tensors whose values it read, by their place among them
    generators: tuple[str, ...] = ()  # the libraries from whose global random generator it drew
    state: dict[str, str] = {}  # the state of all those at the time of the export: label -> digest
    manifest: Manifest
    folder: str | None = None  # the model's folder, if the manifest has paths. See deps/anchors.py


class Export(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of tracing one module call."""

    graphs: tuple[SplitGraph, ...] = ()
    steps: tuple[ExportOrigin, ...] = (ExportOrigin(),)  # the first stands for an unknown origin
    fallbacks: tuple[Fallback, ...] = ()
    untested: tuple[UntestedCall, ...] = ()
    breaks: tuple[ExportBreak, ...] = ()
    error: ExportError | None = None
    log: Digest | None = None
    notes: tuple[str, ...] = ()
    reads: Reads | None = None  # None if unknown, and then the export is never reused
    vetted: Vetted = ()  # as far as the trace itself can tell
    model_vetted: Vetted = ()  # in a stored one: that of the model which it was made for

    def blobs(self) -> list[Digest]:
        """Returns the digests of the blobs that must be stored with it."""
        named = [self.log]
        for graph in self.graphs:
            named += [graph.program.text, *(op.program.text for op in graph.ops)]
        return list(filter(None, dict.fromkeys(named)))
