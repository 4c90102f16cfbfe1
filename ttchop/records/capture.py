"""What one forward pass on the CPU showed of a model: its modules, their calls and the key of each."""

from msgspec import Struct, field

from ttchop.records.manifest import Manifest
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Provenance, Signature
from ttchop.records.sharding import Sharding
from ttchop.records.vetted import Vetted
from ttchop_cache.digests import Key


class TreeNode(Struct, frozen=True, omit_defaults=True):
    """One path of the module tree."""

    path: ModulePath
    parent: ModulePath | None
    class_name: str
    container: bool = False  # it has no code of its own
    twin: ModulePath | None = None  # an earlier path of the same object
    parameters: dict[str, object] = {}


class Call(Struct, frozen=True, array_like=True):
    """One call of a module."""

    path: ModulePath
    key: Key
    caller: int | None  # an index into Capture.calls, which lists callers first
    source: str | None = None  # the line that made the call


# In Group.parts, what begins the name of each part that is a function of the user's.
FUNCTION_PART = "function "
IMPORTED = "the code that runs as your files are imported"  # what an explanation calls Capture.imported


class Group(Struct, frozen=True):
    """The calls that share a key."""

    parts: dict[str, str]  # what the key was made of, to explain a miss
    signature: Signature
    aten: bytes = b""  # the listing whose digest is the part "aten"

    @property
    def ran_users_code(self) -> bool:
        """Whether the call itself, apart from its callees, ran a function of the user's."""
        return any(name.startswith(FUNCTION_PART) for name in self.parts)


class ModelSettings(Struct):
    """What a model's code sets for Tenstorrent's stack, as it loads or in its forward pass."""

    compile_options: dict[str, str] = {}
    variables: dict[str, str | None] = {}  # None if it unsets one


class Capture(Struct, frozen=True, kw_only=True):
    """A loaded model, as its worker describes it to the build."""

    nodes: tuple[TreeNode, ...]
    calls: tuple[Call, ...]
    groups: dict[Key, Group]
    manifest: Manifest
    provenance: Provenance = Provenance()
    imported: str = ""  # a digest of all that ran while the user's files were imported
    large_files: tuple[str, ...] = ()  # the model's files whose digests the command adds to `provenance`
    weightless: bool = False  # it has no real values
    settings: ModelSettings = field(default_factory=ModelSettings)
    sharding: Sharding | None = None  # if several chips were asked for
    notes: tuple[str, ...] = ()
    vetted: Vetted = ()
