"""The table of front ends, which turn a model into StableHLO. Other code compares no front end's name."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class FrontEndInfo(NamedTuple):
    """What a front end can do."""

    module: str = ""  # it defines FRONT_END (frontends/interface.py)
    from_pytorch: bool = True  # it exports a model, so --front-end can name it. Else it reads files of IR
    compile_backend: str | None = None  # what it gives torch.compile, if it uses that
    opens_target: bool = False  # an export needs the target as its device
    original: bool = False  # the run is the original ttchop's, which tests no whole graph and no numbers


DEFAULT_FRONT_END, IR_FILES, ORIGINAL = "torch-xla", "ir", "original"

FRONT_ENDS = {
    DEFAULT_FRONT_END: FrontEndInfo("ttchop.frontends.torch_xla"),
    "tt": FrontEndInfo("ttchop.frontends.tt.front_end", compile_backend="tt", opens_target=True),
    IR_FILES: FrontEndInfo("ttchop.frontends.ir_files.front_end", from_pytorch=False),
    ORIGINAL: FrontEndInfo(from_pytorch=False, original=True),  # only in runs that are read from its folders
}
PYTORCH_FRONT_ENDS = tuple(name for name, info in FRONT_ENDS.items() if info.from_pytorch)

if TYPE_CHECKING:
    FrontEndName = str
else:  # the choices of the flag and of ttchop.toml
    FrontEndName = Literal[("auto", *PYTORCH_FRONT_ENDS)]


def front_end_info(name: str) -> FrontEndInfo:
    """Returns a front end's row. A saved run may name one that this release lacks."""
    return FRONT_ENDS.get(name, FrontEndInfo())
