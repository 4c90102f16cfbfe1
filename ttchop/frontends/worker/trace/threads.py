"""Extends a trace to the threads that the model starts, as torch's modes hold for one thread only."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def in_new_threads(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Has each thread that starts meanwhile run within `context()`. A trace is a fork, so it has no others.

    It works through Python's trace function. A wrapper's frame would make the thread's reads pass for ours.
    """

    def begin(frame: FrameType, event: Any, argument: object) -> Any:
        sys.settrace(None)
        stack = ExitStack()
        stack.enter_context(context())
        if own := sys.gettrace():  # the context's, which has missed this first call
            own(frame, event, argument)

        def end(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                stack.close()
            return end

        return end

    before = threading.gettrace()
    threading.settrace(begin)
    try:
        yield
    finally:
        threading.settrace(before)
