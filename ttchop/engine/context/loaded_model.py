"""Holds a model in a worker, without its random weights for as long as nothing reads them."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.context.model_workers import ModelWorker, NeedsValuesError
from ttchop.errors import ToolError
from ttchop.frontends.messages import Load
from ttchop.records.capture import Capture
from ttchop.records.front_ends import FRONT_ENDS
from ttchop_cache import key_of


class LoadedModel:
    """A model's worker with its capture. If the worker turns out to need values, another takes its place.

    The store remembers that, so that the model's later builds draw their weights at once.
    """

    def __init__(self, build: ModelBuild, request: Load) -> None:
        self._build, self._request = build, request
        self._note = key_of({"reads its weights": build.spec.subject})
        # A worker ends abruptly when it needs values, which one that holds a card must not.
        needs_values = request.numbers or build.spec.workarounds or FRONT_ENDS[build.front_end].opens_target
        if not (needs_values or build.session.store.get("file", self._note, share=False)):
            with suppress(NeedsValuesError):
                self._worker, self.capture = self._load(skip_draws=True)
                return
            self._note_need()
        self._worker, self.capture = self._load(skip_draws=False)

    def ask(self, request: object, expected: Any) -> Any:
        """Sends a request, and returns its answer. See ModelWorker.ask."""
        with suppress(NeedsValuesError):
            return self._worker.ask(request, expected)
        self._note_need()
        self._worker.close(told_all=False)
        self._worker, again = self._load(skip_draws=False)
        self._build.state.read.merge(again.manifest)
        if again.calls != self.capture.calls:
            raise ToolError("the model made other calls when it was loaded again. Build it once more.")
        return self._worker.ask(request, expected)

    def close(self, told_all: bool) -> None:
        self._worker.close(told_all)

    def _load(self, skip_draws: bool) -> tuple[ModelWorker, Capture]:
        build, request = self._build, replace(self._request, skip_draws=skip_draws)
        limit = build.spec.options.load_timeout
        return build.session.servers.load(request, Capture, build.state, build.session.time_left, limit)

    def _note_need(self) -> None:
        self._build.session.store.put("file", self._note, b"yes", share=False)
