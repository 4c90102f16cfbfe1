"""Hands out this machine's job slots, each to one user at a time and under its card's lock."""

import contextlib
import threading
from collections.abc import Iterator

from ttchop.errors import TargetError
from ttchop.pools.retry import BrokenCardError, JobSlot
from ttchop.targets.cards import listed
from ttchop_cache.notices import notify

_POLL_SECONDS = 0.2


class Scheduler:
    """Hands out job slots, the first in the list first.

    A card's lock is kept from its first use until `release`, as its worker holds the card open.
    """

    def __init__(self, slots: list[JobSlot]) -> None:
        self._all = slots
        self._working = list(slots)
        self._idle = slots[::-1]  # the last is taken first: it was used last, so its worker is warm
        self._changed = threading.Condition()
        self._urgent = 0
        self._notified = False
        self._refusal: str | None = None

    @property
    def exhausted(self) -> bool:
        """Whether no slot will ever be handed out again."""
        return self._refusal is not None

    @contextlib.contextmanager
    def take(self, urgent: bool = False) -> Iterator[JobSlot]:
        """Waits for a slot, and holds it during the block. An urgent taker goes before the others."""
        with self._changed:
            self._urgent += urgent
            try:
                while (slot := self._next(urgent)) is None:
                    self._changed.wait(_POLL_SECONDS)
            finally:
                self._urgent -= urgent
        try:
            yield slot
        except BrokenCardError as error:
            with self._changed:
                self._working.remove(slot)
                if not self._working:
                    self._refusal = str(error)
            raise
        finally:
            with self._changed:
                if slot in self._working:
                    self._idle.append(slot)
                self._changed.notify_all()

    def stop(self) -> list[JobSlot]:
        """Refuses all further takers, and returns the slots that are idle."""
        with self._changed:
            self._refusal = "the workers were stopped"
            self._changed.notify_all()
            return list(self._idle)

    def release(self) -> None:
        """Unlocks every card."""
        for slot in self._all:
            if slot.lock:
                slot.lock.release()

    def _next(self, urgent: bool) -> JobSlot | None:
        """Takes an idle slot whose card is free, or returns None if the taker must wait.

        It says so once if other builds hold every card.
        """
        if self._refusal:
            raise TargetError(self._refusal)
        if self._urgent and not urgent:
            return None
        for slot in reversed(self._idle):
            if slot.lock is None or slot.lock.take():
                self._idle.remove(slot)
                return slot
        locks = [slot.lock for slot in self._working if slot.lock]
        if locks and not self._notified and not any(lock.held for lock in locks):
            self._notified = True
            wanted = " or ".join(listed(lock.cards) for lock in locks)
            notify(f"Waiting for {wanted}: another ttchop is using it.")
        return None
