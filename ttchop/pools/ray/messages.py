"""The messages between the command and the driver. The driver numbers the cards, in `card`."""

from msgspec import Struct

from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target


class StartWorkers(Struct, tag=True):
    """Asks for the cluster's cards for this target. The driver then sends events until it is sent None."""

    target: Target
    machine: Machine
    runs: bool


class ListTargets(Struct, tag=True):
    """Asks each node for its own version of this target. The answer is a list of NodeTarget."""

    target: Target


class RunTasks(Struct, tag=True):
    """Asks for tasks to be run (tasks.py). The answers are TaskAnswers, and then None."""

    handler: str
    tasks: list[bytes]
    jobs: int | None  # the most that may run at once


class TaskAnswer(Struct):
    """What a node made of a task, or why it could not run it."""

    task: int
    node: str
    value: bytes | None = None
    problem: str = ""


class NodeTarget(Struct):
    """The target that one card of a node would be, or why the node has none."""

    node: str
    target: Target | None = None
    problem: str = ""


class AssignJob(Struct):
    """Gives an idle card a job. The answer is Done, Failed or CardLost."""

    card: int
    job: Job


class Heartbeat(Struct, tag=True):
    """Says that the cards of every known node have been requested. It repeats, as a sign of life."""


class CardRequested(Struct, tag=True):
    """The driver has asked Ray for a card. Ready or CardLost follows, once the card is free."""

    card: int
    node: str


class Ready(Struct, tag=True):
    """The card has the right toolchain, and takes jobs."""

    card: int


class Done(Struct, tag=True):
    """The card's job has a verdict."""

    card: int
    result: Result


class Failed(Struct, tag=True):
    """The card's job has no verdict, but the card can take another."""

    card: int
    why: str
    bad_input: bool = False
    not_opened: bool = False  # the node's target cannot be used at all


class CardLost(Struct, tag=True):
    """The card was refused or lost."""

    card: int
    why: str
    working: bool = False  # the card had begun its job, so the job may be the cause


Event = Heartbeat | CardRequested | Ready | Done | Failed | CardLost
