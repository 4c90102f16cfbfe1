"""A way round a finding, and what its trial showed. These records name code, and never hold any."""

from msgspec import Struct

from ttchop.records.depths import Evidence
from ttchop.records.verdict import Comparison
from ttchop_cache.digests import Digest


class Candidate(Struct, frozen=True, omit_defaults=True):
    """One method of the library, with what it is to be applied to."""

    method: str  # a key of METHODS (workarounds/methods.py)
    op: str = ""  # the ATen op that it replaces, as in cummax.default
    settings: dict[str, int | str] = {}  # the constants of the method's file, or compile options


class Equality(Struct, frozen=True, omit_defaults=True):
    """How a candidate compares with the original in PyTorch, on the model's own inputs."""

    comparison: Comparison | None = None
    why_not: str = ""  # why there is no comparison
    usable: bool = True  # False if the candidate cannot be applied, or raises
    # Of a rewrite's compared calls: the shapes of their first operands, and each file:line that led to one.
    shapes: tuple[tuple[int, ...], ...] = ()
    sources: tuple[str, ...] = ()


class Cost(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the lines of a finding take of the device, and the peak of the graph around them."""

    ops: int  # StableHLO ops, for one call of the module
    op_bytes: int | None = None  # the most DRAM that one of them needs
    peak_bytes: int | None = None


class Workaround(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A candidate with which a finding was gone."""

    candidate: Candidate
    code: Digest  # of the Python source that was tried
    comparison: Comparison | None = None  # with the original, in PyTorch
    doubt: str = ""  # why it is not verified
    evidence: Evidence | None = None  # that of its ops, if it is verified
    ops_alone: bool = False  # they passed one by one, in a module that still fails
    others: int = 0  # the workarounds that it was tested together with
    before: Cost
    after: Cost


class Rejection(Struct, frozen=True):
    """A candidate that did not help."""

    candidate: Candidate
    reason: str
