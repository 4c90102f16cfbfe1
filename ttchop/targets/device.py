"""The device target."""

from collections.abc import Mapping

from msgspec.structs import replace

from ttchop.errors import InputError, TargetError
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets.cards import VISIBLE_DEVICES, driver_version, visible_cards
from ttchop.targets.pjrt.backend import PjrtBackend, plugin_target
from ttchop_cache import Store


class DeviceBackend(PjrtBackend):
    """Runs programs on this machine's cards."""

    def resolve(self, name: str, options: Options, store: Store, environ: Mapping[str, str]) -> Target:
        return on_cards(plugin_target(name, options, store, environ), options, environ, "--target mock")


def on_cards(target: Target, options: Options, environ: Mapping[str, str], alternative: str) -> Target:
    """Returns the target with the facts of the visible cards. `alternative` is what needs no card."""
    cards = visible_cards(environ, options.arch)
    if not cards:
        wanted = f"{options.arch} card" if options.arch else "card"
        raise TargetError(f"there is no {wanted} in /dev/tenstorrent. {alternative} needs none.")
    if len({(card.arch, card.board) for card in cards}) > 1:
        listed = ", ".join(f"{card} is {card.arch} {card.board}" for card in cards)
        raise InputError(
            f"a build needs cards of one kind, but {listed}. Choose with --arch or {VISIBLE_DEVICES}."
        )
    firmware = ", ".join(sorted({card.firmware for card in cards}))
    parts = target.parts | {"board": cards[0].board, "firmware": firmware, "driver": driver_version()}
    return replace(target, arch=cards[0].arch, parts=parts)


BACKEND = DeviceBackend()
