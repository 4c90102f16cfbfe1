"""Runs the user's command that resets a card, if that can harm no one's work."""

import contextlib
import os
import signal
import subprocess
import tempfile

from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.targets.cards import Card, all_cards, processes_using
from ttchop.workers.process import describe_exit, tail

_RESET_TIMEOUT = 300.0  # a reset can hang too
_NUMBER, _ADDRESS = "TTCHOP_CARD", "TTCHOP_CARD_ADDRESS"
_FOR_ONE_CARD = f"--reset-command 'tt-smi -r ${_ADDRESS}'"


def reset_advice(card: Card) -> str:
    """Returns the sentence that says how to reset this card and no other."""
    return f"If no one is using it, reset it with `tt-smi -r {card.address}`."


def other_users(card: Card) -> str | None:
    """Names the processes that have a card open, if the driver lists any."""
    found = processes_using(card)
    return f"{card} is in use by process {', '.join(found)}" if found else None


class CardResets:
    """Runs the reset command and counts its runs. It may reset any card, so a whole pool shares one count."""

    def __init__(self, command: str | None) -> None:
        self.command = command
        self.events: list[Card] = []  # one as a reset begins, and one as it ends

    def objection(self, card: Card, opened: bool) -> str | None:
        """Returns why a stuck card, which the driver lists no user of, may not be reset, or None if it may.

        `opened` says that its health check could open it, which takes the runtime's lock on it.
        """
        if not self.command:
            return f"{reset_advice(card)} ttchop does that with {_FOR_ONE_CARD}."
        if not opened and processes_using(card) is None:
            return f"It was not reset, as this driver does not say who has it open. {reset_advice(card)}"
        others = [] if _NUMBER in self.command else [one for one in all_cards() if one.node != card.node]
        for other in others:
            if processes_using(other) != []:
                busy = other_users(other) or f"{other} may be in use"
                return f"It was not reset, as the command names no card and {busy}. Give {_FOR_ONE_CARD}."
        return None

    def run(self, card: Card) -> str | None:
        """Resets a card. Returns why that failed, if it did."""
        assert self.command
        self.events.append(card)
        environ = os.environ | {_NUMBER: str(card.number), _ADDRESS: card.address}
        environ.pop(VISIBLE_DEVICES, None)  # or tt-smi would count only those cards, and take another one
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.command,
                shell=True,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                code = process.wait(_RESET_TIMEOUT)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                return f"no answer in {_RESET_TIMEOUT:g} s"
            finally:
                self.events.append(card)
            log.seek(0)
            return f"{describe_exit(code)} {tail(log.read().decode(errors='replace'), 3)}" if code else None
