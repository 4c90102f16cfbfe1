"""The one way to tell the user something while work goes on. It lies here as the store warns too."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


_show: Callable[[str], None] = _to_stderr


def notify(text: str) -> None:
    """Shows a message, by default on stderr. Any thread may call it."""
    _show(text)


def warn(text: str) -> None:
    """Shows a warning."""
    notify(f"warning: {text}")


@contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    """Sends every message to `show` during the block, for a caller that draws on the terminal itself."""
    global _show
    before, _show = _show, show
    try:
        yield
    finally:
        _show = before
