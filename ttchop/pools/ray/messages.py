"""What the command, the relay and the cards tell each other."""

from msgspec import Struct

from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target


class StartWorkers(Struct, tag=True):
    """Take the cluster's cards for this target. The relay then sends events until it is sent None."""

    target: Target
    machine: Machine
    runs: bool


class Survey(Struct, tag=True):
    """Ask each node what it has for this target. The answer is a list of Offers."""

    target: Target


class NodeTarget(Struct):
    """One card, or why a node has none."""

    node: str
    target: Target | None = None
    problem: str = ""


class AssignJob(Struct):
    card: int
    job: Job


class Heartbeat(Struct, tag=True):
    """Every node's cards have been asked for. It comes again and again, as a sign of life."""


class CardRequested(Struct, tag=True):
    card: int
    node: str


class Ready(Struct, tag=True):
    card: int


class Done(Struct, tag=True):
    card: int
    result: Result


class Failed(Struct, tag=True):
    """The card lives, but has no verdict."""

    card: int
    why: str
    bad_input: bool = False


class CardLost(Struct, tag=True):
    """The card was refused or lost."""

    card: int
    why: str
    working: bool = False  # it had begun its job, which may be what ended it


Event = Heartbeat | CardRequested | Ready | Done | Failed | CardLost
