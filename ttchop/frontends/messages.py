"""What a build and the worker that holds its model tell each other."""

from msgspec import Struct

from ttchop.records.export import Export
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.records.targets import Target
from ttchop.records.verdict import Program


class ModelServerSetup(Struct):
    environ: dict[str, str]  # the command's, before we set our own variables
    scratch: str


class Preload(Struct):
    """For the server, under `watch`."""

    folders: list[str]  # the model's
    libraries: list[str]


class Load(Struct, tag=True):
    """A worker's first request. The answer is a Capture."""

    spec: ModelSpec  # its options are only those that shape an export
    folder: str
    parts: dict[str, str]  # of every module key
    numbers: bool  # samples will be asked for
    exporter: str  # the module that defines EXPORTER. Files of IR need none
    timeout: float  # for one export
    takes_ttir: bool  # the target can test IR that is past StableHLO


class Refusal(Struct, tag=True):
    """The answer to any request that cannot be met."""

    message: str
    bad_input: bool
    read: Manifest | None = None  # what was read until then


class DeviceLease(Struct):
    """A target that the tests have let go of, and the environment in which a process finds it."""

    target: Target
    environ: dict[str, str]


class MakeExport(Struct, tag=True):
    """The answer is Exported."""

    call: int
    samples: str | None = None  # a folder for each graph's real inputs and results, named by its index
    loan: DeviceLease | None = None


class CheckExport(Struct, tag=True):
    """Does a stored export hold for this call? The answer is Exported, without blobs."""

    call: int
    export: Export


class Exported(Struct, tag=True):
    export: Export
    blobs: dict[str, bytes] = {}
    sources: tuple[str | None, ...] = ()  # each step's file:line, as it is now
    installed: dict[str, str] = {}  # the stamps of the library files that it depends on
    stale: tuple[str, ...] = ()  # why a stored export does not hold
    read: Manifest | None = None


class HashValues(Struct, tag=True):
    """The answer is a digest of the call's weights, inputs and results."""

    call: int


class Quote(Struct, tag=True):
    """The answer is a Snippet for each source that can be read."""

    sources: tuple[str, ...]


class MakeSubgraph(Struct, tag=True):
    """Make a program of some of a graph's ops, given by their lines. The answer is a Part."""

    text: str
    lines: tuple[int, ...]


class Subgraph(Struct, tag=True):
    program: Program
    text: bytes


class Answer(Struct, tag=True):
    """Wraps any other answer, so that one can be told from a Refusal."""

    value: bytes


Request = MakeExport | CheckExport | HashValues | Quote | MakeSubgraph
