"""The table of front ends, which turn a model into StableHLO. Other code compares no front end's name."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class FrontEndInfo(NamedTuple):
    """What a front end can do."""

    module: str = ""  # it defines FRONT_END (frontends/interface.py)
    from_pytorch: bool = True  # it exports a model, so --front-end can name it. Else it reads files of IR
    compile_backend: str | None = None  # what its reproducers give torch.compile, if it uses that
    # It prepares a model as tt-xla's users do: moved with `to`, and in training mode under --backward.
    as_on_a_card: bool = False
    notes: tuple[str, ...] = ()  # what it cannot see, for each report
    links: bool = False  # it can trace each unique child once, and link the graphs
    opens_target: bool = False  # an export needs the target as its device
    original: bool = False  # the run is the original ttchop's, which tests no whole graph and no numbers

    def backend_for_call(self, stops_export: bool) -> str | None:
        """Returns the backend under which a finding's call shows its fault, or None if it needs none.

        Our own backend is not there to call. Its ATen calls need none, and dynamo's errors show under any.
        """
        return self.compile_backend if self.opens_target or stops_export else None


DEFAULT_FRONT_END, IR_FILES, ORIGINAL = "dynamo", "ir", "original"

_LAZY_TRACE = (
    "The front end torch-xla does not see what torch.compile does: dynamo's errors and graph breaks, the"
    " model's branches for it, Tenstorrent's decompositions and composites, and its 16-bit multiplies."
    " --front-end dynamo does."
)

FRONT_ENDS = {
    DEFAULT_FRONT_END: FrontEndInfo(
        "ttchop.frontends.dynamo.front_end", compile_backend="aot_eager", as_on_a_card=True, links=True
    ),
    "torch-xla": FrontEndInfo("ttchop.frontends.torch_xla", notes=(_LAZY_TRACE,)),
    "tt": FrontEndInfo(
        "ttchop.frontends.tt.front_end", compile_backend="tt", as_on_a_card=True, opens_target=True
    ),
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
