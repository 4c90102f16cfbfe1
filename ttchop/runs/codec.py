"""Encodes and decodes a run. The same JSON lies in the store and in an output folder's run.json."""

import msgspec

from ttchop.errors import InputError
from ttchop.records.run import RUN_FORMAT, Run
from ttchop.text import decode


class _Header(msgspec.Struct):
    """The fields that every format, past or future, keeps."""

    format: int
    version: object = None


def encode_run(run: Run) -> bytes:
    return msgspec.json.encode(run)


def decode_run(data: bytes, where: str) -> Run:
    """Decodes a run, or raises InputError if it is damaged or newer. `where` names it in that error."""
    try:
        run = msgspec.json.decode(decode(data), type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        _refuse_newer(data, where)
        raise InputError(f"{where} is damaged: {error}") from None
    if run.format > RUN_FORMAT:
        _refuse_newer(data, where)
    problem = _broken_invariant(run)
    if problem:
        raise InputError(f"{where} is damaged: {problem}")
    return run


def _refuse_newer(data: bytes, where: str) -> None:
    """Raises InputError if the run is in a later format, which need not decode as this one."""
    try:
        header = msgspec.json.decode(decode(data), type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    if header.format > RUN_FORMAT:
        writer = f"ttchop {header.version}" if header.version else "a later ttchop"
        raise InputError(
            f"{where} is in a newer format ({header.format}, written by {writer}); "
            f"this ttchop reads up to format {RUN_FORMAT}. Upgrade ttchop to open it."
        )


def _broken_invariant(run: Run) -> str | None:
    """Describes a broken rule that every reader counts on and the types cannot express, if any."""
    if run.format < 1:
        return f"there is no format {run.format}"
    if not run.models or (len(run.models) > 1 and not run.suite):
        return f"it holds {len(run.models)} models"
    if len({model.name for model in run.models}) < len(run.models):
        return "two of its models have one name"
    return None
