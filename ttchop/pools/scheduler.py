"""Hand out stations, one user at a time, each under its card's lock."""

import contextlib
import threading
from collections.abc import Iterator

from ttchop.errors import ToolError
from ttchop.pools.health import WedgedError
from ttchop.pools.retry import Station
from ttchop_cache.notices import notify

_POLL_SECONDS = 0.2


class Scheduler:
    """A card's lock is kept from its first use until `release`, as its worker holds the card open."""

    def __init__(self, stations: list[Station]) -> None:
        self._all = stations
        self._working = list(stations)
        self._idle = list(stations)  # the last one is used first: its worker is warm
        self._changed = threading.Condition()
        self._urgent = 0
        self._told = False
        self._refusal: str | None = None

    @property
    def exhausted(self) -> bool:
        return self._refusal is not None

    @contextlib.contextmanager
    def take(self, urgent: bool = False) -> Iterator[Station]:
        """Wait for a station. An urgent taker goes before the others."""
        with self._changed:
            self._urgent += urgent
            try:
                while (station := self._next(urgent)) is None:
                    self._changed.wait(_POLL_SECONDS)
            finally:
                self._urgent -= urgent
        try:
            yield station
        except WedgedError as error:
            with self._changed:
                self._working.remove(station)
                if not self._working:
                    self._refusal = str(error)
            raise
        finally:
            with self._changed:
                if station in self._working:
                    self._idle.append(station)
                self._changed.notify_all()

    def stop(self) -> list[Station]:
        """Hand out no more. Returns the stations that are idle."""
        with self._changed:
            self._refusal = "the workers were stopped"
            self._changed.notify_all()
            return list(self._idle)

    def release(self) -> None:
        for station in self._all:
            if station.lock:
                station.lock.release()

    def _next(self, urgent: bool) -> Station | None:
        if self._refusal:
            raise ToolError(self._refusal)
        if self._urgent and not urgent:
            return None
        for station in reversed(self._idle):
            if station.lock is None or station.lock.take():
                self._idle.remove(station)
                return station
        locks = [station.lock for station in self._working if station.lock]
        if locks and not self._told and not any(lock.held for lock in locks):
            self._told = True
            notify(
                f"Waiting for {' or '.join(str(lock.card) for lock in locks)}: another ttchop is using it."
            )
        return None
