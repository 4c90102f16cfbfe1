"""What the harness's runner asks of its worker."""

from msgspec import Struct


class Command(Struct):
    """Asks for a program to be run. The answer is its exit code."""

    arguments: list[str]
    folder: str
    environ: dict[str, str]
    log: str
