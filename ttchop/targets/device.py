"""The device target."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.deps.variables import MESH_DESCRIPTOR, RUNTIME_ROOT, VISIBLE_DEVICES
from ttchop.errors import InputError, TargetError
from ttchop.records.machines import chips_of
from ttchop.records.targets import Target
from ttchop.targets.cards import all_cards, cards_of_machine, driver_version, family_of, listed, usable_cards
from ttchop.targets.pjrt.backend import PjrtBackend, plugin_target
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options

# A worker sees one chip. Of these boards that is only a part, so the runtime must be told the mesh of a
# board that has one such chip.
_ONE_CHIP_OF = {"p300": "p150", "galaxy-blackhole": "p150", "galaxy-wormhole": "n150"}
_MESH = "tt_metal/fabric/mesh_graph_descriptors/{}_mesh_graph_descriptor.textproto"
_NEVER_RUN = (
    "ttchop's code for several cards has never met a card: it was tested on stand-ins alone. Confirm a"
    " failure with tt-xla before you report it."
)


class DeviceBackend(PjrtBackend):
    """Runs programs on this machine's cards."""

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        return on_cards(plugin_target(name, options, store, environ), options, environ, "--target mock")

    def notes(self, target: Target) -> tuple[str, ...]:
        return (_NEVER_RUN,) if target.machine else ()

    def late_variables(self, target: Target, environ: Mapping[str, str]) -> dict[str, str]:
        """Names the runtime's own mesh of one chip, if the board needs that."""
        board = target.parts["board"]
        like = next((like for start, like in _ONE_CHIP_OF.items() if board.startswith(start)), None)
        if like is None or target.machine:
            return {}
        mesh = Path(environ.get(RUNTIME_ROOT, ""), _MESH.format(like)).absolute()
        if not mesh.is_file():
            raise TargetError(
                f"one chip of a {board} opens only with the runtime's {_MESH.format(like)}, which is missing."
                f" Name the runtime's folder in {RUNTIME_ROOT}."
            )
        return {MESH_DESCRIPTOR: str(mesh)}


def on_cards(target: Target, options: "Options", environ: Mapping[str, str], alternative: str) -> Target:
    """Returns the target with the facts of the usable cards. `alternative` is what needs no card."""
    cards = usable_cards(environ, options.arch)
    if not cards:
        wanted = f"{options.arch} card" if options.arch else "card"
        hidden = VISIBLE_DEVICES in environ and all_cards()
        where = f"that {VISIBLE_DEVICES} and --devices allow" if hidden else "in /dev/tenstorrent"
        raise TargetError(f"there is no {wanted} {where}. {alternative} needs none.")
    if len({(card.arch, family_of(card.board)) for card in cards}) > 1:
        kinds = ", ".join(f"{card} is {card.arch} {card.board}" for card in cards)
        raise InputError(f"a build needs cards of one kind, but {kinds}. Choose with --devices or --arch.")
    if cards_of_machine(cards, target.machine) is None:
        raise TargetError(
            f"{target.machine} has {chips_of(target.machine)} chips, which is more than this machine has in"
            f" {listed(cards)}. {alternative} needs no card."
        )
    parts = {
        "board": family_of(cards[0].board),
        "firmware": ", ".join(sorted({card.firmware for card in cards})),
        "driver": driver_version(),
    }
    return replace(target, arch=cards[0].arch, parts=target.parts | parts)


BACKEND = DeviceBackend()
