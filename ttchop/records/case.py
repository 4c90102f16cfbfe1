"""case.json: what `ttchop replay` needs to test a program again without the model."""

from msgspec import Struct

from ttchop.records.kinds import Kind
from ttchop.records.options import Options
from ttchop.records.run import Toolchain
from ttchop.records.verdict import AtenCall, Program

CASE_FORMAT = 1
CASE_FILE = "case.json"
PROGRAM_FILE = "stablehlo.mlir"
SCRIPT_FILE = "repro_torch.py"


class Case(Struct, frozen=True, kw_only=True):
    """All that is needed to test a finding again.

    A host fallback or a trace error has an ATen call and no program.
    """

    format: int = CASE_FORMAT
    kind: Kind
    message: str
    program: Program | None  # its text is in PROGRAM_FILE
    aten: AtenCall | None
    options: Options
    toolchain: Toolchain
    own_values: bool = False  # it was compared on the model's own inputs and weights
    stand_ins: bool = False  # the program or the call may have other numbers than the model's
