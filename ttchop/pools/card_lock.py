"""A lock that allows one build at a time on a card, whoever runs it and whatever store it uses."""

import contextlib
import fcntl
import os

from ttchop.errors import ToolError
from ttchop.targets import cards


class CardLock:
    """A lock on one card, which ends with its process.

    Its file lies beside the runtime's own locks, so containers that share those share this one too.
    """

    def __init__(self, card: cards.Card) -> None:
        self.card = card
        self._path = cards.ROOT / f"dev/shm/ttchop-{card.address}.lock"
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> bool:
        """Takes the lock if it is free, without waiting. Returns whether it is held now."""
        if self._descriptor is None:
            descriptor = self._open()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        try:
            # Linux refuses O_CREAT on another user's file in a shared folder, so making it is a step apart.
            with contextlib.suppress(FileExistsError):
                made = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
                os.fchmod(made, 0o444)
                return made
            return os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError as error:
            raise ToolError(f"cannot lock {self.card}: {error}") from None
