"""What a runner and the worker of the `ttnn` wheel tell each other."""

from msgspec import Struct


class OpenWheel(Struct, tag=True):
    """A worker's first message. It has no answer, as the device opens with the first program."""

    python: str  # that of the `ttnn` wheel
    environ: dict[str, str]
    folder: str  # where the runtime runs, and leaves its logs


class Place(Struct, tag=True):
    """Asks for a run without values. The answers are Opened, and Placed, Untranslated, Stopped or Broken."""

    ttnn: str
    folder: str  # for the script


class Opened(Struct, tag=True):
    """Says that the device is open, so that what follows is about the program."""


class Placed(Struct, tag=True):
    """Says that the runtime took every call, and placed every buffer."""


class Untranslated(Struct, tag=True):
    """Says that the program has no script."""

    what: str  # the op, attribute or type that the translator lacks


class Stopped(Struct, tag=True):
    """Says that the program did not run to its end. The worker's output may say more."""

    reason: str
    exit_code: int | None = None  # if the runtime's process ended
    call: str = ""  # the TTNN op that it had got to
    source_line: int | None = None  # that op's, in the StableHLO
    dtypes: tuple[str, ...] = ()  # of that op's tensors
