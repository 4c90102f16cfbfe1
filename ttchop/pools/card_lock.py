"""A lock that allows one build at a time on a card, whoever runs it and whatever store it uses."""

import contextlib
import fcntl
import os

from ttchop.errors import ToolError
from ttchop.targets import cards


class CardLock:
    """A lock on one or more cards, which ends with its process.

    Its files lie beside the runtime's own locks, so containers that share those share these too.
    """

    def __init__(self, *locked: cards.Card) -> None:
        self.cards = sorted(locked)
        self._descriptors: list[int] = []

    @property
    def held(self) -> bool:
        return bool(self._descriptors)

    def take(self) -> bool:
        """Takes the lock if every card is free, without waiting. Returns whether it is held now.

        All builds take cards in one order, and keep none while they wait, so no two can block each other.
        """
        if self.held:
            return True
        try:
            for card in self.cards:
                self._descriptors.append(_open(card))
                fcntl.flock(self._descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
        except ToolError:
            self.release()
            raise
        return self.held

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _open(card: cards.Card) -> int:
    path = cards.ROOT / f"dev/shm/ttchop-{card.address}.lock"
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder, so making it is a step apart.
        with contextlib.suppress(FileExistsError):
            made = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(made, 0o444)
            return made
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise ToolError(f"cannot lock {card}: {error}") from None
