"""Get each call's export: from this build, from the store, or from the model's worker."""

import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import msgspec

from ttchop.deps.check import changes, edited_meanwhile
from ttchop.engine.model_workers import ModelWorker
from ttchop.engine.session import Session
from ttchop.engine.state import BuildState
from ttchop.engine.verdict_cache import RealValues
from ttchop.errors import ToolError
from ttchop.frontends.messages import CheckExport, DeviceLease, Exported, HashValues, MakeExport
from ttchop.records.capture import Capture
from ttchop.records.export import Export
from ttchop.records.manifest import Manifest
from ttchop.records.targets import Target


class ExportCache:
    def __init__(
        self,
        session: Session,
        worker: ModelWorker,
        capture: Capture,
        folder: str,
        account: BuildState,
        lent: Target | None,
    ) -> None:
        """`lent` is the target, if an export opens it."""
        self.missed: list[int] = []  # the calls whose key had no export
        self._session = session
        self._store = session.store
        self._worker = worker
        self._capture = capture
        self._folder = folder
        self._account = account
        self._lent = lent
        self._known: dict[str, Exported] = {}

    def export(self, call: int) -> Exported:
        key = self._capture.calls[call].key
        if key not in self._known:
            with self._account.timing("export"):
                self._known[key] = found = self._get(call, key)
            self._account.read.merge(Manifest(installed=found.installed))
        return self._known[key]

    def real_values(self, call: int) -> list[RealValues]:
        """For each graph of the call. They are written out only if some test lacks its verdict."""
        key = self._capture.calls[call].key
        graphs = self._known[key].export.graphs
        values = self._worker.ask(HashValues(call), str)

        @cache
        def folder() -> Path:
            made = tempfile.mkdtemp(dir=self._session.scratch)
            with self._account.timing("export"):
                again = self._make(call, made).export
            if [graph.program for graph in again.graphs] != [graph.program for graph in graphs]:
                raise ToolError(
                    f"{self._capture.calls[call].path} gave other graphs when it was traced again"
                )
            return Path(made)

        def file(index: int) -> Path:
            return folder() / str(index)

        return [RealValues(f"{key} {values} {index}", partial(file, index)) for index in range(len(graphs))]

    def _make(self, call: int, samples: str | None = None) -> Exported:
        with ExitStack() as stack:
            loan = None
            if self._lent:  # the tests wait meanwhile
                environ = stack.enter_context(self._session.pool(self._lent, runs=True).reserve_device())
                loan = DeviceLease(self._lent, environ)
            made: Exported = self._worker.ask(MakeExport(call, samples, loan), Exported)
        return made

    def _get(self, call: int, key: str) -> Exported:
        settings, account = self._session.settings, self._account
        hit = self._stored(call, key) if settings.use_cache else None
        recheck = hit and settings.wants_recheck()
        if hit and not recheck and not (settings.retry_failed and hit.export.error):
            account.work.modules_reused += 1
            return hit
        made = self._make(call)
        account.work.modules_exported += 1
        export = made.export
        for data in made.blobs.values():
            self._store.put_blob(data)
        if made.read:
            account.read.merge(made.read)
        if export.reads is None or (made.read and edited_meanwhile(made.read, self._store, self._folder)):
            account.reusable = False
        elif settings.use_cache:
            self._store.put("export", key, msgspec.msgpack.encode(export), export.blobs())
        if hit and recheck:
            account.rechecked += 1
            if _essence(hit.export) != _essence(export):
                account.differences.append(
                    f"the export of {self._capture.calls[call].path} came out otherwise"
                )
        return msgspec.structs.replace(made, blobs={})

    def _stored(self, call: int, key: str) -> Exported | None:
        try:
            export = msgspec.msgpack.decode(self._store.get("export", key) or b"", type=Export)
        except msgspec.DecodeError:
            self.missed.append(call)
            return None
        if export.reads is None or export.reads.folder not in (None, self._folder):
            return None
        stale = list(changes(export.reads.manifest, self._store, self._folder))
        if not stale:
            checked: Exported = self._worker.ask(CheckExport(call, export), Exported)
            if not checked.stale:
                self._account.read.merge(export.reads.manifest)
                return checked
            stale = list(checked.stale)
        self._account.causes += stale
        return None


def _essence(export: Export) -> object:
    return export.graphs, export.fallbacks, export.error and export.error.message
