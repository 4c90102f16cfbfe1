"""The parts from which an export is linked: templates of its children, and its own skeleton.

docs/linking.md explains them. They hold constants and arguments as they are, and never leave the machine.
"""

from typing import Literal

from msgspec import Struct, field

from ttchop.records.export import ExportOrigin, Reads, Site
from ttchop.records.module_paths import ModulePath
from ttchop_cache.digests import Key

Kind = Literal["tensor", "object", "constant", "index", "container", "dict", "instance"]


class Shape(Struct, frozen=True, array_like=True):
    """A value that crosses the edge of a call, as dynamo sees it.

    Tensors and objects have a slot, numbered in the order in which they first cross.
    """

    kind: Kind
    text: str = ""  # a type, a class, a constant, or the place of an index
    slot: int = -1
    items: tuple["Shape", ...] = ()


class Step(Struct, frozen=True, array_like=True):
    """One use that a child makes of an object that it was given, such as a call of a cache's method."""

    action: Literal["getattr", "hasattr", "call", "method"]
    slot: int
    name: str
    arguments: Shape
    module: str  # the one within the child that takes it, as a relative path
    site: Site | None  # the line that its ops are blamed on, unless the object's own code is the user's
    hidden: tuple[str, ...]  # the attributes and globals that the child has set for the while
    result: Shape


class Interface(Struct, frozen=True):
    """All that a parent's trace sees of a child's call."""

    arguments: Shape
    steps: tuple[Step, ...]
    result: Shape
    unspecialized: str  # the child's modules that dynamo treats as plain objects


class Seams(Struct):
    """Where the tensors that cross an edge could lie within the pattern of an FX pass."""

    tails: set[str] = set()  # the places in a pattern that one could have, by what computes it
    heads: set[str] = set()  # and by what uses it


class Coverage(Struct, frozen=True):
    """The calls in the source that a trace came to. See trace/account.py."""

    reached: frozenset[str] = frozenset()
    read: frozenset[str] = frozenset()
    layers: frozenset[str] = frozenset()  # these two hold relative paths
    branching: frozenset[str] = frozenset()


class Missed(Struct, frozen=True, array_like=True):
    """A call that computes, and is in no graph unless one of the results in `unless` is used."""

    origin: ExportOrigin
    torch_op: str
    reason: str
    unless: tuple[int, ...] = ()


class PieceArgument(Struct, frozen=True, array_like=True):
    """Says what an argument of a piece stands for."""

    source: Literal["input", "tensor", "data"]  # a tensor that crossed, one of the module's, or a literal
    number: int = 0  # its place among those
    data: bytes = b""  # a literal's, as a Packed


class Piece(Struct, frozen=True, kw_only=True):
    """A graph that is not linked yet, with the account of its trace."""

    text: str  # StableHLO, in which each location is an index into `origins`
    arguments: tuple[PieceArgument, ...]
    origins: tuple[ExportOrigin, ...]
    coverage: Coverage = Coverage()
    missed: tuple[Missed, ...] = ()


class Template(Struct, kw_only=True, eq=False):
    """The trace of a child's call. It stands for each call with the same state and arguments."""

    interface: Interface
    reads: Reads
    pinned: dict[str, int]  # the indexes whose values it depends on, by place
    shared: tuple[int, ...]  # the slots of the results that nothing may write to
    # These are filled in as its graph is compiled.
    later: Reads | None = None  # the files and variables that were read by then
    variables: dict[str, str] = {}  # the latter as the worker has them
    seams: Seams = field(default_factory=Seams)
    needs: dict[int, tuple[int, ...]] = {}  # by the slot of each result of `piece`: its inputs, by number
    piece: Piece | None = None


class OpenCall(Struct, frozen=True):
    """A child's call that a skeleton leaves open."""

    path: ModulePath
    interface: int  # an index into Skeleton.interfaces
    number: int  # in the markers of its results
    needs: dict[int, tuple[int, ...]]  # as the template had them, for each result that is used
    written: tuple[int, ...]  # the results that the parent writes to
    foreign: frozenset[str]  # describes what the parent has changed or hands over, which it must not reach


class Skeleton(Struct, frozen=True, kw_only=True):
    """A parent's graph with its children's calls left open."""

    piece: Piece
    calls: tuple[OpenCall, ...]
    interfaces: tuple[Interface, ...]
    seams: Seams
    written: tuple[int, ...]  # the placeholders that it writes to
    cache_results: tuple[int, ...]  # the places of the results that are new tensors of the KV cache
    dynamic: tuple[ModulePath, ...]  # the modules whose classes dynamo came to treat as plain ones
    refused: dict[ModulePath, str]  # see Linked
    attributes_on_host: bool  # see TracePlan
    reads: Reads | None = None


class Linking(Struct, frozen=True, kw_only=True):
    """Asks for an export to be linked, and brings what is stored for it."""

    children: dict[ModulePath, Key]  # those that may get a template, each with the key of its templates
    templates: dict[Key, list[Template]] = {}
    skeleton: Skeleton | None = None
    refused: dict[ModulePath, str] = {}  # the children that must be traced inline, and why


class Linked(Struct, kw_only=True):
    """How an export was linked."""

    templates: dict[Key, list[Template]] = {}  # those that it used or made, if they may be stored
    skeleton: Skeleton | None = None  # a new one
    traced: int = 0  # the children's calls that dynamo read for a template
    calls: int = 0  # the children's calls that were linked
    from_skeleton: bool = False  # dynamo did not read the parent
    refused: dict[ModulePath, str] = {}  # the children that were traced inline, and why
    notes: list[str] = []  # why the skeleton did not hold, or why the export was made whole
    # If this try is void, what the next must be: linked without the skeleton and `refused`, or whole.
    again: Literal["", "linked", "whole"] = ""
