"""The cards in this machine, as the kernel driver describes them. Nothing here opens one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.errors import InputError
from ttchop.records.machines import chips_of

ROOT = Path("/")
_PCI_VENDOR = "0x1e52"
ARCH_BY_PCI_ID = {"0x401e": "wormhole", "0xb140": "blackhole"}
_UNKNOWN = "unknown"
_CHIPS_OF_CARD = {"n300": 2}  # its second chip is reached only through the first


class Card(NamedTuple):
    """One Tenstorrent card of this machine. Each chip of a p300 or a Galaxy counts as one."""

    number: int  # its place in order of PCI address, which is how the runtime counts
    address: str
    node: str  # its name in /dev/tenstorrent
    arch: str
    board: str  # n150, p150a
    firmware: str

    def __str__(self) -> str:
        return f"card {self.number} ({self.address})"


def visible_cards(environ: Mapping[str, str], arch: str | None = None) -> list[Card]:
    """Returns the cards that TT_VISIBLE_DEVICES allows, and with `arch` only those of that chip.

    An empty value allows none.
    """
    cards = all_cards()
    if cards and VISIBLE_DEVICES in environ:
        names = [name for name in environ[VISIBLE_DEVICES].replace(" ", "").split(",") if name]
        cards = _choose(cards, names, VISIBLE_DEVICES)
    return [card for card in cards if arch in (None, card.arch)]


def usable_cards(environ: Mapping[str, str], arch: str | None) -> list[Card]:
    """Returns the visible cards, less those that do not say what board they are while another does.

    The driver asks the chip for that, so such a card is most likely stuck.
    """
    cards = visible_cards(environ, arch)
    return [card for card in cards if card.board != _UNKNOWN] or cards


def cards_of_machine(cards: Sequence[Card], machine: str | None) -> list[Card] | None:
    """Returns the first cards that have a machine's chips between them, or None if there are too few."""
    chips = 0
    for count, card in enumerate(cards, 1):
        chips += _CHIPS_OF_CARD.get(family_of(card.board), 1)
        if chips >= chips_of(machine):
            return list(cards[:count])
    return None


def listed(cards: Sequence[Card]) -> str:
    return " and ".join(map(str, cards))


def with_only(devices: Sequence[str], environ: Mapping[str, str]) -> Mapping[str, str]:
    """Returns an environment in which no card is visible but those that --devices names, if it names any."""
    cards = visible_cards(environ) if devices else []
    if not cards:
        return environ
    chosen = _choose(cards, devices, "--devices")
    return {**environ, VISIBLE_DEVICES: ",".join(card.address for card in chosen)}


def family_of(board: str) -> str:
    """Returns a board's name without the letter for its cooling and ports: p150 for p150a."""
    return re.sub(r"(?<=\d)[a-z]$", "", board)


def processes_using(card: Card) -> list[str] | None:
    """Returns the ids of the processes that have a card open, or None if the driver is too old to say.

    A process in another container has the id 0.
    """
    try:
        return sorted(set((ROOT / f"proc/driver/tenstorrent/{card.node}/pids").read_text().split()))
    except OSError:
        return None


def driver_version() -> str:
    return _read(ROOT / "sys/module/tenstorrent/version")


def on_the_bus() -> bool:
    """Returns whether a card is plugged in, with or without a driver."""
    return any(_read(path) == _PCI_VENDOR for path in ROOT.glob("sys/bus/pci/devices/*/vendor"))


def all_cards() -> list[Card]:
    """Returns the cards that this process could open, whatever TT_VISIBLE_DEVICES says."""
    # A container sees every card in /sys, but in /dev only those that it was given.
    nodes = (node.name for node in ROOT.glob("dev/tenstorrent/*") if node.name.isdigit())
    folders = (ROOT / f"sys/class/tenstorrent/tenstorrent!{node}" for node in nodes)
    found = {(folder / "device").resolve().name: folder for folder in folders if (folder / "device").exists()}
    return [
        Card(
            number,
            address,
            folder.name.partition("!")[2],
            ARCH_BY_PCI_ID.get(_read(folder / "device/device"), _UNKNOWN),
            _read(folder / "tt_card_type"),
            _read(folder / "tt_fw_bundle_ver"),
        )
        for number, (address, folder) in enumerate(sorted(found.items()))
    ]


def _choose(cards: list[Card], names: Sequence[str], setting: str) -> list[Card]:
    """Returns the cards with these numbers, PCI addresses or parts of one. `setting` is where they stand."""
    chosen: list[Card] = []
    for name in names:
        is_address = ":" in name or "." in name
        named = [
            card
            for card in cards
            if (name.lower() in card.address if is_address else name == str(card.number))
        ]
        if not named:
            raise InputError(
                f"{setting} names the card {name!r}. The usable cards are: {', '.join(map(str, cards))}"
            )
        chosen += named
    return list(dict.fromkeys(chosen))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return _UNKNOWN
