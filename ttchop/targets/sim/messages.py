"""What a ScriptRunner and its worker tell each other, besides the messages in targets/wheel."""

from msgspec import Struct

from ttchop.records.job import Job
from ttchop.records.sharding import Spec
from ttchop.records.verdict import CallError, Divergence
from ttchop.targets.compared import Compared


class Simulate(Struct, tag=True):
    """Asks for one job. The answers are Opened, any number of SoFar, and Simulated or why not."""

    job: Job
    ttnn: str
    folder: str  # for the script and its values
    result_specs: tuple[Spec, ...] = ()  # on several chips, as the compiler left them


class Simulated(Struct, tag=True):
    """Says that the program ran to its end, and how its numbers came out."""

    compared: Compared
    seconds: dict[str, float]
    divergence: Divergence | None = None
    errors: list[CallError] = []
