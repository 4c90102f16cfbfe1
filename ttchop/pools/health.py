"""A card gives verdicts only while it is known to work."""

import contextlib
import os
import signal
import subprocess
import tempfile

from msgspec.structs import replace

from ttchop.errors import ToolError
from ttchop.records.depths import Depth
from ttchop.records.job import Job, Result
from ttchop.targets.cards import Card
from ttchop.targets.runner import CANARY, CANARY_TOLERANCE, MachineFaultError, Runner
from ttchop.workers.process import describe_exit, tail
from ttchop_cache.notices import notify

_RESET_TIMEOUT = 300.0  # a reset can hang too


class WedgedError(ToolError):
    """The card does not work, and could not be mended."""


class Resets:
    """The user's reset command. It may reset every card, so all the cards of a pool share one count."""

    def __init__(self, command: str | None) -> None:
        self.command = command
        self.events: list[Card] = []  # one as a reset begins, and one as it ends

    def run(self, card: Card) -> str | None:
        """Why it failed, if it did."""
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


class CheckedTester:
    """Runs a known program before the first job and after each failure."""

    def __init__(self, tester: Runner, card: Card, resets: Resets) -> None:
        self._tester = tester
        self._card = card
        self._resets = resets
        self._sound_at: set[Depth] = set()
        self._wedged: str | None = None
        self._used = False  # the check itself leaves nothing behind

    @property
    def used(self) -> bool:
        return self._used and self._tester.used

    def prepare(self, job: Job) -> None:
        self._check(job.depth, "")

    def attempt(self, job: Job) -> Result:
        events = len(self._resets.events)
        result = self._attempt(job)
        if result.verdict.kind and len(self._resets.events) > events:
            result = self._attempt(job)  # the card may have been at fault, so it must fail on a fresh one too
        return result

    def script(self, job: Job) -> bytes | None:
        return self._tester.script(job)

    def stop_worker(self) -> None:
        self._sound_at.clear()
        self._tester.stop_worker()

    def _attempt(self, job: Job) -> Result:
        self.prepare(job)
        sound_at, self._sound_at = self._sound_at, set()
        result = self._tester.attempt(job)
        self._used = self._tester.used
        if result.verdict.kind in (None, "unsupported"):
            self._sound_at = sound_at
        self._check(job.depth, f" after {job.program.op} ended in `{result.verdict.kind}`")
        return result

    def _check(self, depth: Depth, when: str) -> None:
        if not self._wedged and depth not in self._sound_at and (fault := self._fault(depth)):
            news = f"{self._card} failed its health check{when}: {fault}"
            self._tester.stop_worker()
            if not self._resets.command:
                self._wedged = f"{news}\nReset it with `tt-smi -r`, or give that as --reset-command."
            else:
                notify(f"{news}\nResetting it: {self._resets.command}")
                if failure := self._resets.run(self._card):
                    self._wedged = f"{news}\nThe reset command failed: {failure}"
                elif fault := self._fault(depth):
                    self._wedged = f"{news}\nIt fails after a reset too: {fault}"
        if self._wedged:
            self._tester.stop_worker()
            raise WedgedError(self._wedged)
        self._sound_at.add(depth)

    def _fault(self, depth: Depth) -> str | None:
        try:
            verdict = self._tester.attempt(replace(CANARY, depth=depth, tolerance=CANARY_TOLERANCE)).verdict
        except MachineFaultError as error:
            return str(error)
        return (verdict.message or verdict.kind) if verdict.kind else None
