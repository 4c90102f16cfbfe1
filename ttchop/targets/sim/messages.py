"""What a ScriptRunner and its worker tell each other."""

from msgspec import Struct

from ttchop.records.job import Job
from ttchop.records.verdict import CallError, Divergence
from ttchop.targets.compared import Compared


class OpenSimulator(Struct, tag=True):
    """A worker's first message. It has no answer, as the simulator opens with the first program."""

    python: str  # that of the `ttnn` wheel
    environ: dict[str, str]
    folder: str  # where the runtime runs, and leaves its logs


class Simulate(Struct):
    """Asks for one job. The answers are Opened, any number of SoFar, and Broken or one of those below."""

    job: Job
    ttnn: str
    folder: str  # for the script and its values


class Opened(Struct, tag=True):
    """Says that the simulator is open, so that what follows is about the program."""


class Simulated(Struct, tag=True):
    """Says that the program ran to its end, and how its numbers came out."""

    compared: Compared
    seconds: dict[str, float]
    divergence: Divergence | None = None
    errors: list[CallError] = []


class Untranslated(Struct, tag=True):
    """Says that the program has no script."""

    what: str  # the op, attribute or type that the translator lacks


class Stopped(Struct, tag=True):
    """Says that the program did not run to its end. The worker's output may say more."""

    call: str  # the TTNN op that it had got to, or ""
    reason: str
    exit_code: int | None = None  # if the runtime's process ended
