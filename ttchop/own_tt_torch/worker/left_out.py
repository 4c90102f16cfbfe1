"""Stands for what tt-xla's `tt_torch` has and ours lacks. A file may import it, but not use it."""

from typing import Any, NoReturn

from ttchop.own_tt_torch import refusal


class _LeftOut(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(cls.full_name)

    full_name: str


def left_out(name: str) -> Any:
    """Returns a class that stands for a function or class. Calling it raises, so it has no instance."""
    return _LeftOut(name.rpartition(".")[2], (), {"full_name": name})
