"""What a build and the worker that holds its model tell each other."""

from msgspec import Struct

from ttchop.records.export import Export
from ttchop.records.linking import Linked, Linking
from ttchop.records.manifest import Manifest, Search
from ttchop.records.options import ModelSpec
from ttchop.records.sharding import Axes, ShardingRequest
from ttchop.records.targets import Target
from ttchop.records.verdict import Program
from ttchop.records.workaround import Equality
from ttchop_cache.digests import Digest

NEEDS_VALUES = "ttchop has skipped the values of this tensor"


class ModelServerSetup(Struct):
    """A server's first message."""

    environ: dict[str, str]  # the command's, less those that belong to one command
    seccomp: bool  # it may have the kernel log the files that are opened
    exporter: str  # see Load


class ModelWorkerSetup(Struct):
    """A worker's first message.

    The answer is None, or else the imports that a server for `file` should have made, and this one has not.
    """

    environ: dict[str, str]  # the command's, before ttchop sets its own variables
    scratch: str
    log: str  # the address of its AccessLog
    file: str | None  # the model's, or HUB_PREFIX, if its libraries can be imported ahead


class ImportAhead(Struct):
    """Has an extension of a resident run these leading imports of a model's file."""

    environ: dict[str, str]
    scratch: str
    file: str
    statements: list[str]


class Load(Struct, tag=True):
    """Asks a new worker to load a model and capture its forward pass. The answer is a Capture."""

    spec: ModelSpec  # its options are only those that shape an export
    folder: str
    parts: dict[str, str]  # of every module key
    numbers: bool  # samples will be asked for
    exporter: str  # the module that defines EXPORTER. Files of IR need none
    as_on_a_card: bool  # see FrontEndInfo
    timeout: float  # for one export
    takes_ttir: bool  # the target can test IR that is past StableHLO
    skip_draws: bool = False  # if a random weight is then read, the worker prints NEEDS_VALUES and ends
    sharding: ShardingRequest | None = None


class Compare(Struct, tag=True):
    """Asks a new worker to compare the spec's last workaround with the original. The answer is Compared."""

    spec: ModelSpec
    exporter: str  # see Load
    as_on_a_card: bool  # see FrontEndInfo
    chips: int = 1  # of the machine, which the model's code may ask for


class Compared(Struct):
    """How a workaround compares, and what the model read meanwhile."""

    equality: Equality
    read: Manifest


class Downloading(Struct, tag=True):
    """Says how far a download has got. Any number of these may come before the answer to Load."""

    name: str  # may be empty
    done: int
    total: int  # 0 if it is not known


class Refusal(Struct, tag=True):
    """Says that a request cannot be met."""

    message: str
    bad_input: bool
    read: Manifest | None = None  # what was read until then


class DeviceLease(Struct):
    """A target that the tests have let go of, and the environment in which a process finds it."""

    target: Target
    environ: dict[str, str]


class MakeExport(Struct, tag=True):
    """Asks for the export of one call. The answer is Exported."""

    call: int
    samples: str | None = None  # a folder for each graph's real inputs and results, named by its index
    lease: DeviceLease | None = None
    linking: Linking | None = None  # without it, the trace is whole


class CheckExport(Struct, tag=True):
    """Asks whether a stored export is still valid for a call. The answer is Exported, without blobs."""

    call: int
    export: Export


class Exported(Struct, tag=True):
    """An export, with what the worker knows of it in this build."""

    export: Export
    blobs: dict[Digest, bytes] = {}
    sources: tuple[str | None, ...] = ()  # each step's file:line, as it is now
    searches: dict[str, Search] = {}  # those that its imports make here
    stale: tuple[str, ...] = ()  # why a stored export does not hold
    linked: Linked | None = None
    read: Manifest | None = None


class HashValues(Struct, tag=True):
    """Asks for a digest of a call's weights, inputs and results."""

    call: int


class SpecsOfCall(Struct, tag=True):
    """Asks how a call's tensors are split. The answer is a NamedSpec for each that has a name, by its place.

    See SplitGraph.places. Any other tensor is replicated.
    """

    call: int


class Quote(Struct, tag=True):
    """Asks for the text around source lines. The answer is a Snippet for each that can be read."""

    sources: tuple[str, ...]


class AboutGraph(Struct):
    """A request about one graph, for which the model is not needed."""

    text: str  # as it was exported, without shardings
    whole: Program  # as it was tested. Lines are those of this one's text


class MakeSubgraph(AboutGraph, tag=True):
    """Asks for a program made of some of a graph's ops, given by their lines. The answer is a Subgraph."""

    lines: tuple[int, ...]


class SpecsOfResults(AboutGraph, tag=True):
    """Asks for the Spec of each of a sharded graph's results."""


class ShardingsAt(AboutGraph, tag=True):
    """Asks for the shardings that meet at the op on a line. The answer is a list of OpSharding."""

    line: int
    axes: Axes


class Subgraph(Struct, tag=True):
    """A program that is part of a larger graph, with its text."""

    program: Program
    text: bytes


class Answer(Struct, tag=True):
    """Wraps any other answer, so that one can be told from a Refusal."""

    value: bytes


Request = (
    MakeExport | CheckExport | HashValues | SpecsOfCall | Quote | MakeSubgraph | SpecsOfResults | ShardingsAt
)
