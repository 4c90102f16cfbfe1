"""A program, and what the toolchain made of it. A Digest names a blob in the store."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ttchop.records.depths import ComparisonLevel, Depth, Evidence, Stage, got_through_compiler, reaches
from ttchop.records.kinds import KINDS, Kind, KindInfo, is_failure
from ttchop.records.machines import ONE_CHIP, Mesh
from ttchop.records.memory import Memory
from ttchop.records.sharding import Spec
from ttchop.records.vetted import Vetted
from ttchop_cache.digests import Digest

# The `op` of a program that is a module's whole graph.
WHOLE_GRAPH = "graph"
_TYPES_OF_THE_CHIP = ("f32", "bf16", "i32", "ui32", "ui16", "ui8")


class Tensor(Struct, frozen=True, omit_defaults=True):
    """A program's argument or result. An argument also says how to make values for it."""

    shape: tuple[int, ...]  # -1 is a dynamic size
    dtype: str  # as MLIR spells it: f32, bf16, i64, i1
    role: Literal["input", "parameter", "constant"] = "input"
    # Seeded values are uniform in [low, high); without bounds, floats are standard normal.
    low: float | None = None
    high: float | None = None
    spec: Spec = ()  # how an argument is split over the mesh. The shape is that of the whole

    def __str__(self) -> str:
        return "x".join([*("?" if size < 0 else str(size) for size in self.shape), self.dtype])


class Program(Struct, frozen=True, omit_defaults=True):
    """Stand-alone StableHLO in canonical form: one op with its constants, or a whole graph."""

    text: Digest
    op: str  # stablehlo.add, or WHOLE_GRAPH
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: str = ""  # the op's attributes on one line, for display
    random: bool = False  # it draws random numbers, so its values cannot be compared
    conv_weight_bytes: int = 0  # its largest convolution weight; some builds of the mock have a limit
    mesh: Mesh = ONE_CHIP  # with several chips, its text has the mesh and the arguments' specs too


class Comparison(Struct, frozen=True, omit_defaults=True):
    """Numbers set against a reference. The figures are those of the worst result."""

    level: ComparisonLevel
    passed: bool
    pcc: float | None = None
    max_error: float | None = None  # as a share of the largest expected value
    detail: str = ""  # why it failed
    weak: str = ""  # why a pass shows little: a random op, or a near-constant result


Cause = Literal["one call", "rounded integers", "adds up", "lowering"]
_CAUSES: dict[Cause, str] = {
    "one call": "It starts at {call}, which is wrong on its own operands",
    "rounded integers": "It starts at {call}, which rounds whole numbers that must stay exact",
    "adds up": "No single call causes it: the error adds up, and passes the tolerance at {call}",
    "lowering": "No single call causes it: the compiler's TTNN graph is off in exact arithmetic too",
}


class Divergence(Struct, frozen=True, omit_defaults=True):
    """Where among a program's TTNN calls its mismatch starts, and how."""

    cause: Cause
    call: str | None = None  # ttnn.pow_tensor
    line: int | None = None  # in the TTNN
    source_line: int | None = None  # in the StableHLO

    @property
    def description(self) -> str:
        return _CAUSES[self.cause].format(call=self.call)


class CallError(Struct, frozen=True, array_like=True):
    """How far the result of one TTNN call is from exact arithmetic on the program's inputs."""

    line: int  # in the TTNN
    pcc: float | None
    max_error: float | None
    passed: bool


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The outcome of one test. `kind` is None for a pass."""

    stage: Stage
    kind: Kind | None = None
    evidence: Evidence | None = None  # set for a pass, and for what an inconclusive test did show
    message: str = ""  # the toolchain's own words, on one line
    trace: str = ""  # the whole diagnostic
    bytes_wanted: int | None = None
    bytes_available: int | None = None
    numbers: Comparison | None = None
    levels: tuple[Comparison, ...] = ()  # every comparison made; `numbers` is the one that decided
    first_bad_line: int | None = None  # in a whole graph: the op that is too large, or the first wrong one
    ttir: Digest | None = None  # its loc("-":LINE:COL) point into the program's text
    ttnn: Digest | None = None
    log: Digest | None = None  # all that the toolchain printed
    script: Digest | None = None  # only in runs of the first release: see Finding.ttnn_script
    values: Digest | None = None  # after a mismatch, the inputs and the expected results, as numpy saves them
    divergence: Divergence | None = None  # in a pass: a call that is wrong, though no result shows it
    errors: Digest | None = None  # for a graph that was simulated, a packed list of CallError
    seconds: dict[str, float] = {}  # by "compile", "run", "compare"
    depth: Depth | None = None  # the depth that was asked for; None in a run of the first release
    memory: Memory | None = None  # None without a TTNN graph
    own_ops: tuple[str, ...] = ()  # the TTNN ops in its graph that only the community build has
    wheel: str = ""  # a digest of the `ttnn` wheel's files, if its mock judged in place of the plugin's
    result_specs: tuple[Spec, ...] = ()  # on several chips, how the compiler leaves each result split
    unbridged: bool = False  # libtt may partition the op on `first_bad_line` wrongly, so nothing is shown
    vetted: Vetted = ()  # of the program's numbers and the test's inputs

    @property
    def info(self) -> KindInfo | None:
        """Its kind's row in the table, or None for a pass."""
        return KINDS[self.kind] if self.kind else None

    @property
    def least_evidence(self) -> Evidence | None:
        """What it shows. A program that is inconclusive in a graph that compiled has at least compiled."""
        if is_failure(self.kind) or self.unbridged:
            return None
        return self.evidence or ("compiled" if self.kind else None)

    @property
    def too_large(self) -> bool:
        """Whether it lacked memory, as its account says it must. Only a card runs such a program."""
        return bool(self.memory and self.memory.too_large and self.info and self.info.lacks_memory)

    @property
    def crowded(self) -> bool:
        """Whether it ran out of DRAM, which its tensors nearly fill: the gaps between them took the rest."""
        lacks_dram = self.info and self.info.lacks_memory and "DRAM buffer" in self.message
        return bool(lacks_dram and self.memory and self.memory.crowded)

    @property
    def saw_own_values(self) -> bool:
        """Whether its program may have been run on the model's own inputs and weights."""
        return "inputs" not in self.vetted and got_through_compiler(self.stage)

    @property
    def shown_at(self) -> Depth | None:
        """The least depth that is known to show this failure."""
        return "compile" if self.too_large or not got_through_compiler(self.stage) else self.depth

    def falls_short_of(self, required: Evidence | None) -> bool:
        """Returns whether it is no failure, and yet shows less than is required."""
        return not is_failure(self.kind) and not reaches(self.least_evidence, required)

    def with_compilation_of(self, other: "Verdict") -> "Verdict":
        """Returns it with all that the compiler gave in another test of the same program."""
        return replace(
            self,
            ttir=other.ttir,
            ttnn=other.ttnn,
            memory=other.memory,
            own_ops=other.own_ops,
            result_specs=other.result_specs,
        )

    def blobs(self) -> list[Digest]:
        return [
            blob for blob in (self.ttir, self.ttnn, self.log, self.script, self.values, self.errors) if blob
        ]


class Test(Struct, frozen=True):
    """A program with its verdict."""

    __test__ = False  # not a class for pytest to collect

    program: Program
    verdict: Verdict


class Argument(Struct, frozen=True, omit_defaults=True):
    """One argument of an ATen call, as data: stored records never hold code."""

    # "torch" is a dtype, layout or memory format, with its name in `value`: float32, strided.
    # "float" has its repr in `value`, as JSON has no inf or nan. "other" cannot be written again.
    kind: Literal["tensor", "list", "plain", "float", "torch", "device", "other"]
    value: bool | int | str | None = None
    shape: tuple[int, ...] = ()
    dtype: str = ""  # as torch spells it, without "torch."
    items: "tuple[Argument, ...]" = ()


class AtenCall(Struct, frozen=True, omit_defaults=True):
    """A call that PyTorch made, with enough detail to make it again."""

    name: str  # aten::cummax
    overload: str  # default
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] = {}

    @property
    def operands(self) -> list[Argument]:
        """Its tensors, also those in a list."""
        given = [*self.args, *self.kwargs.values()]
        return [one for argument in given for one in (argument, *argument.items) if one.kind == "tensor"]


def byte_size(tensor: Tensor) -> int:
    bits = re.search(r"\d+", tensor.dtype)
    each = max(1, int(bits[0]) // 8 if bits else 0) * (2 if tensor.dtype.startswith("complex") else 1)
    return abs(math.prod(tensor.shape)) * each


def host_bytes(program: Program, compared: bool) -> int:
    """Returns the size of the tensors that the host holds at once to run a program.

    If its results are not compared, its inputs are zeros that take no memory. The plugin borrows them, and
    converts one at a time. Only those of a type that the chip lacks are copied beforehand.
    """
    if compared:
        return sum(map(byte_size, [*program.inputs, *program.outputs]))
    borrowed = [byte_size(tensor) for tensor in program.inputs if tensor.dtype in _TYPES_OF_THE_CHIP]
    return sum(map(byte_size, program.inputs)) - sum(borrowed) + max(borrowed, default=0)


def toolchain_notes(verdicts: Sequence[Verdict], of_model: Sequence[Verdict] = ()) -> Iterator[str]:
    """Says how many programs the `ttnn` wheel judged, and which ops of libtt's own the passes rest on.

    `of_model` are those of the verdicts that are on the model's own graphs.
    """
    if count := len({verdict.ttnn for verdict in verdicts if verdict.wheel}):
        programs = "1 program" if count == 1 else f"{count:,} programs"
        among = ", including the whole model" if any(verdict.wheel for verdict in of_model) else ""
        yield f"Tenstorrent's ttnn wheel judged {programs} on its mock card{among}. The plugin did the rest."
    if ops := sorted({op for one in verdicts if not is_failure(one.kind) for op in one.own_ops}):
        names = ", ".join(ops)
        yield f"A pass rests on {names}, which only libtt has. Tenstorrent's own plugin may fail there."
