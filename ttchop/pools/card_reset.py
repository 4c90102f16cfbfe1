"""Runs the user's command that resets a card."""

import contextlib
import os
import signal
import subprocess
import tempfile

from ttchop.targets.cards import Card
from ttchop.workers.process import describe_exit, tail

_RESET_TIMEOUT = 300.0  # a reset can hang too


class CardResets:
    """Runs the reset command and counts its runs. It may reset any card, so a whole pool shares one count."""

    def __init__(self, command: str | None) -> None:
        self.command = command
        self.events: list[Card] = []  # one as a reset begins, and one as it ends

    def run(self, card: Card) -> str | None:
        """Resets a card. Returns why that failed, if it did."""
        assert self.command
        self.events.append(card)
        environ = os.environ | {"TTCHOP_CARD": str(card.number), "TTCHOP_CARD_ADDRESS": card.address}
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
