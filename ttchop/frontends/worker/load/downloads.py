"""Reports the downloads that a load makes."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from ttchop.frontends.messages import Downloading

_SECONDS_BETWEEN_REPORTS = 0.25


@dataclass
class _Download:
    """What one progress bar counts. A bar that is turned off keeps none of this itself."""

    name: str
    done: float
    reported: float = 0.0  # when


@contextmanager
def reporting_downloads(report: Callable[[Downloading], None]) -> Iterator[None]:
    """Calls `report` as bytes arrive, from any thread but one at a time, and never after the block.

    The hub's client and torch.hub count bytes with tqdm, whether or not its bar is shown.
    """
    try:
        from tqdm.std import tqdm
    except ImportError:
        yield
        return
    start, update = tqdm.__init__, tqdm.update
    lock, reporter = threading.Lock(), os.getpid()

    def on_start(bar: Any, *args: Any, **keywords: Any) -> None:
        start(bar, *args, **keywords)
        if keywords.get("unit") == "B":
            name = str(keywords.get("desc") or "").rpartition("/")[2]  # it may be the end of an address
            bar.ttchop_download = _Download(name, keywords.get("initial") or 0)
            tell(bar, 0)

    def on_update(bar: Any, n: float = 1) -> Any:
        if hasattr(bar, "ttchop_download"):
            tell(bar, n)
        return update(bar, n)

    def tell(bar: Any, more: float) -> None:
        if os.getpid() != reporter:  # a fork may have inherited the lock while it was held
            return
        with lock:
            download, total = bar.ttchop_download, int(bar.total or 0)
            download.done += more
            due = time.monotonic() - download.reported > _SECONDS_BETWEEN_REPORTS
            if reporter and (due or download.done == total):
                download.reported = time.monotonic()
                report(Downloading(download.name, int(download.done), total))

    try:
        with patch.multiple(tqdm, __init__=on_start, update=on_update):
            yield
    finally:
        with lock:
            reporter = 0
