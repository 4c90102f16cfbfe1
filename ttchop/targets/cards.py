"""The cards in this machine, as the kernel driver describes them. Nothing here opens one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttchop.errors import InputError

ROOT = Path("/")
VISIBLE_DEVICES = "TT_VISIBLE_DEVICES"
_PCI_VENDOR = "0x1e52"
ARCH_BY_PCI_ID = {"0x401e": "wormhole", "0xb140": "blackhole"}


class Card(NamedTuple):
    """One Tenstorrent card of this machine."""

    number: int  # its place in order of PCI address, which is how the runtime counts
    address: str
    arch: str
    board: str  # n150, p150a
    firmware: str

    def __str__(self) -> str:
        return f"card {self.number} ({self.address})"


def visible_cards(environ: Mapping[str, str], arch: str | None = None) -> list[Card]:
    """Returns the cards that TT_VISIBLE_DEVICES allows, and with `arch` only those of that chip."""
    cards = _all_cards()
    names = [name for name in environ.get(VISIBLE_DEVICES, "").replace(" ", "").split(",") if name]
    if cards and names:
        cards = choose(cards, names, VISIBLE_DEVICES)
    return [card for card in cards if arch in (None, card.arch)]


def choose(cards: list[Card], names: Sequence[str], setting: str) -> list[Card]:
    """Returns the cards with these numbers or PCI addresses. `setting` is where the user named them."""
    known = {name: card for card in cards for name in (str(card.number), card.address)}
    for name in names:
        if name.lower() not in known:
            usable = ", ".join(map(str, cards)) or "none"
            raise InputError(f"{setting} names the card {name!r}. The usable cards are: {usable}")
    return list(dict.fromkeys(known[name.lower()] for name in names))


def driver_version() -> str:
    return _read(ROOT / "sys/module/tenstorrent/version")


def on_the_bus() -> bool:
    """Returns whether a card is plugged in, with or without a driver."""
    return any(_read(path) == _PCI_VENDOR for path in ROOT.glob("sys/bus/pci/devices/*/vendor"))


def _all_cards() -> list[Card]:
    # A container sees every card in /sys, but in /dev only those that it was given.
    nodes = (node.name for node in ROOT.glob("dev/tenstorrent/*") if node.name.isdigit())
    folders = (ROOT / f"sys/class/tenstorrent/tenstorrent!{node}" for node in nodes)
    found = {(folder / "device").resolve().name: folder for folder in folders if (folder / "device").exists()}
    return [
        Card(
            number,
            address,
            ARCH_BY_PCI_ID.get(_read(folder / "device/device"), "unknown"),
            _read(folder / "tt_card_type"),
            _read(folder / "tt_fw_bundle_ver"),
        )
        for number, (address, folder) in enumerate(sorted(found.items()))
    ]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "unknown"
