"""Read the flags of `build` without typer, whose start-up takes longer than a build with no change."""

import argparse
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from ttchop.cli.build_flags import BuildFlags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def quick_flags(words: list[str]) -> BuildFlags | None:
    """None for `--help` and for any mistake, which are typer's to answer."""
    parser = _Parser(prog="ttchop", usage="", add_help=False, allow_abbrev=False)
    for name, annotation in BuildFlags.__annotations__.items():
        kind, flag = get_args(annotation)
        if flag.positional:
            parser.add_argument(name, nargs="*")
        else:
            parser.add_argument(*filter(None, ("--" + name.replace("_", "-"), flag.short)), **_reading(kind))
    try:
        given = vars(parser.parse_args(words))
    except ValueError:
        return None
    given["names"] = given["names"] or None
    return BuildFlags(**given)


def _reading(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": "store_true"}
    value = get_args(kind)[0]  # the other is None
    if value in (str, int, float, Path):
        return {"type": value}
    return {"action": "append"} if get_origin(value) is list else {"choices": get_args(value)}
