"""How a build goes about its work, and how it reports progress. None of it is in a key."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from ttchop.config.residents import chosen_residence
from ttchop.records.run import ModelRun
from ttchop.records.targets import Machine

POLL_SECONDS = 0.1  # how soon a model that waits notices that it should stop


@dataclass(frozen=True)
class Settings:
    """How to build, as opposed to Options, which say what to build."""

    use_cache: bool = True
    retry_failed: bool = False
    recheck: float = 0.0  # the share of hits to do again
    budget: float | None = None  # seconds for a whole run
    machine: Machine = field(default_factory=lambda: Machine(residence=chosen_residence()))
    models_on_nodes: bool = False  # the nodes of the cluster build a suite's models whole
    log_ops: bool = False

    def wants_recheck(self) -> bool:
        """Draws whether the next cache hit is to be done again."""
        return random.random() < self.recheck


class Listener:
    """Receives a build's progress. This base class ignores it."""

    def model(self, name: str | None, number: int, total: int) -> None:
        """Marks the start of a model's build. Only the models of a suite have names."""

    def model_done(self, model: ModelRun, folder: Path | None) -> None:
        """Gives the result of a suite's model, and the folder that now holds its report."""

    def stage(self, text: str) -> None:
        """Says what the build is doing now."""

    def downloading(self, text: str) -> None:
        """Names the file that a load is fetching and says how far it is, or gives "" when it has come."""

    def counts(self, modules: int, done: int, queued: int) -> None:
        """Gives the modules visited so far, and the programs tested of those known to need it."""

    def waiting_for(self, what: str) -> None:
        """Names the export or the test that the build waits for, or "" when it has come."""

    def found(self, text: str) -> None:
        """Gives a failure as soon as it is seen. The model's result says whether it stands."""

    def edited(self, text: str) -> None:
        """Gives an edited module's own verdict, ahead of the model's."""

    def line(self, text: str) -> None:
        """Gives a line of the op log, or says which model a cluster's node has built."""


class OutOfTimeError(Exception):
    """A budget of time is spent, or the build was interrupted."""
