"""A diff as plain data. Every renderer is a function of it."""

from typing import Literal, get_args

from msgspec import Struct

from ttchop.errors import UNDECIDED_EXIT_CODE
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Finding, KnownOutcome, Run
from ttchop.records.verdict import Comparison

Category = Literal["model", "toolchain", "target", "options"]
State = Literal["changed", "added", "removed"]
# The id of the finding that stands for a model that does not load. It has no reproducer.
BROKEN = "broken-model"


class Cause(Struct, frozen=True):
    """One thing that differs between what the two runs were given."""

    category: Category
    what: str  # file, function, package, variable, part, option and the like
    name: str
    old: str | None = None  # None: it was absent, or is known only by a digest
    new: str | None = None
    state: State = "changed"


class Change(Struct, frozen=True):
    """A finding that came, went or changed, with only the modules in which it did."""

    finding: Finding  # the old run's if it went, else the new run's
    before: Finding | None = None  # what it replaces
    note: str = ""
    ticket: str | None = None


class Untested(Struct, frozen=True):
    """Modules of which the new run shows less than the old one did."""

    modules: tuple[ModulePath, ...]
    reason: str
    finding: Finding | None = None  # a failure that is no longer seen, and not shown to be fixed


class Drift(Struct, frozen=True):
    """A comparison of numbers whose figures moved while its verdict stayed."""

    module: ModulePath
    op: str  # WHOLE_GRAPH for the module itself
    old: Comparison
    new: Comparison


class Peak(Struct, frozen=True, kw_only=True):
    """One run's peak of DRAM, and its parts. A part is None where the run does not say."""

    peak_bytes: int
    weights_bytes: int
    cache_bytes: int | None
    activations_bytes: int | None
    constants_bytes: int | None
    chips: int  # the figures are those of each


class Growth(Struct, frozen=True):
    """The bytes by which one part of a module's memory grew. They are negative if it shrank."""

    module: ModulePath
    part: str  # a field of Peak
    bytes: int
    removed: bool  # the module is the old run's alone


class PeakChange(Struct, frozen=True):
    """A peak of DRAM that differs between the runs."""

    module: ModulePath  # whose graphs were counted
    whole: bool
    old: Peak
    new: Peak
    modules: tuple[Growth, ...]  # the largest first


class Traffic(Struct, frozen=True):
    """Some collectives of one run."""

    count: int = 0
    total_bytes: int = 0  # of all their calls, on one chip


class CollectiveChange(Struct, frozen=True):
    """The collectives of one kind in like modules, where their number or their size differs."""

    op: str
    module: ModulePath  # the first that has it: the new run's, unless that has none
    source: str | None
    old: Traffic
    new: Traffic


class OpChange(Struct, frozen=True):
    """A unique op of one run that the other lacks."""

    op: str | None  # None for a host fallback
    types: str
    attributes: str
    torch_op: str | None
    module: ModulePath
    touched: bool = True  # False if its module did not change, or the other run could not export that module


class ModelDiff(Struct, kw_only=True):
    """All that changed in one model."""

    name: str
    folder: str = ""  # from the new run's output folder to this model's
    old_folder: str = ""
    old_name: str = ""
    compared: bool = False  # whether both runs have a result for it
    causes: list[Cause] = []
    regressed: list[Change] = []
    fixed: list[Change] = []
    changed: list[Change] = []
    known: list[Change] = []  # ticketed failures that the old run could not have shown
    unchanged: list[Change] = []  # findings that fail in both
    untested: list[Untested] = []
    undecided: list[str] = []  # why the new run lacks the evidence to say that nothing else regressed
    drifted: list[Drift] = []
    memory: list[PeakChange] = []  # at most one
    collectives: list[CollectiveChange] = []  # the largest change first
    added: list[ModulePath] = []
    removed: list[ModulePath] = []
    moved: dict[ModulePath, ModulePath] = {}  # old path -> new path
    ops_added: list[OpChange] = []
    ops_removed: list[OpChange] = []
    stale: list[KnownOutcome] = []  # known failures that now pass, fail differently or match too much
    notes: list[str] = []

    @property
    def is_new(self) -> bool:
        """Whether the old run does not list this model."""
        return not self.old_name


class IrDiff(Struct, frozen=True):
    """The diff of one module's IR at one level."""

    module: str
    level: str
    text: str  # a unified diff; empty if the two are the same
    notes: tuple[str, ...] = ()  # why a side is missing, or is cut from its parent's graph


class Diff(Struct, frozen=True, kw_only=True):
    """All that changed between two runs, by model."""

    old: Run
    new: Run
    old_name: str
    new_name: str
    suite: bool  # whether module paths need their model's name
    models: tuple[ModelDiff, ...]
    ir: tuple[IrDiff, ...] = ()

    @property
    def regressed(self) -> list[Change]:
        return [change for model in self.models for change in model.regressed]

    @property
    def undecided(self) -> list[ModelDiff]:
        return [model for model in self.models if model.undecided]

    @property
    def exit_code(self) -> int:
        return 1 if self.regressed else UNDECIDED_EXIT_CODE if self.undecided else 0

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for model in self.models for note in model.notes))

    @property
    def causes(self) -> list[Category]:
        found = {cause.category for model in self.models for cause in model.causes}
        return [category for category in get_args(Category) if category in found]
