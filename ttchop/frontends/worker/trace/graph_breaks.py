"""Finds the places at which dynamo ends a graph, or leaves a function to Python."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch._dynamo.exc import SkipFrame, Unsupported

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Dynamo
from ttchop.frontends.worker.trace.origins import TraceOrigin, rebased
from ttchop.frontends.worker.trace.translation import Translation
from ttchop.records.module_paths import ModulePath

Break = tuple[str, TraceOrigin]  # a reason, and where

_BRANCH = "Data-dependent branching"  # dynamo's words for it where it raises
_TOO_MANY = "Dynamo reached its limit of recompilations, and compiles this function no more"
_LIMIT = re.compile(r"\w+_limit reached|Dynamo \w+ limit exceeded")  # in torch 2.9, and in 2.11
_SUBJECT = re.compile(r"Explanation: [^\n`]*`([\w.]+)`")


class DynamoBreaks:
    """Notes what stops dynamo in each function, and tells `on_break` each time that the function runs.

    Dynamo translates a function once, and other modules of the class may use the result.
    """

    def __init__(
        self, translation: Translation, running: Callable[[], ModulePath], on_break: Callable[..., None]
    ) -> None:
        self._translation = translation
        self._running = running
        self._on_break = on_break
        self._refusals: list[tuple[Unsupported, TraceOrigin]] = []  # in the function being translated
        self._found: Break | None = None
        self._by_code: dict[int, tuple[CodeType, ModulePath, Break]] = {}  # with the module it was found in
        Dynamo.REFUSE.wrap(self._on_refusal)
        Dynamo.TRANSLATE.wrap(self._translate)
        Dynamo.END_GRAPH.wrap(self._on_graph_end)
        Dynamo.COMPILE_FRAME.wrap(self._compile)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Reports the breaks of the functions that this thread runs meanwhile."""
        before = sys.gettrace()

        def on_call(frame: FrameType, event: Any, argument: object) -> Any:
            if known := self._by_code.get(id(frame.f_code)):
                _, first, (reason, origin) = known
                self._on_break(reason, rebased(origin, first, self._running()))
            return before and before(frame, event, argument)

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _compile(self, compile_frame: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        self._refusals, self._found = [], None
        try:
            result = call_for_model(compile_frame, code, *args, **kwargs)
        except Unsupported as error:
            at_limit = _TOO_MANY, TraceOrigin(self._running(), (code, 0))
            self._keep(code, at_limit if _LIMIT.match(error.msg) else self._refusal(error.msg))
            raise
        self._keep(result.guarded_code.code if result.guarded_code else code, self._found)
        return result

    def _keep(self, code: CodeType, found: Break | None) -> None:
        if found:
            self._by_code[id(code)] = code, self._running(), found

    def _on_refusal(self, make: Callable[..., None], error: Any, *args: Any, **kwargs: Any) -> None:
        make(error, *args, **kwargs)
        self._refusals.append((error, self._translation.origin()))

    def _translate(self, translate: Callable[[Any], None], translator: Any) -> None:
        try:
            call_for_model(translate, translator)
        except SkipFrame as skip:
            if "graph break" in str(skip):  # else the function makes no call
                cause = skip.__context__
                branch = _BRANCH, self._translation.origin_of_error
                self._found = self._refusal(cause.msg) if isinstance(cause, Unsupported) else branch
            raise

    def _on_graph_end(self, end: Callable[..., Any], *args: Any, reason: Any, **kwargs: Any) -> Any:
        if reason.reason.startswith("generic_jump"):
            self._found = _BRANCH, self._translation.origin()
        elif reason.graph_break:
            self._found = self._refusal(reason.reason) or (reason.reason, self._translation.origin())
        return call_for_model(end, *args, reason=reason, **kwargs)

    def _refusal(self, message: str) -> Break | None:
        """Returns the refusal with this message, or else the latest. Dynamo gets over others by itself."""
        matching = [one for one in self._refusals if one[0].msg == message] or self._refusals
        return (_reason(matching[-1][0].msg), matching[-1][1]) if matching else None


def _reason(message: str) -> str:
    """Returns the title of dynamo's message, with the name that it is about. The rest quotes paths."""
    title, subject = message.strip().partition("\n")[0], _SUBJECT.search(message)
    return f"{title}: {subject[1]}" if subject and subject[1] not in title else title
