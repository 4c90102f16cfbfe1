"""The cache of exports, by module key."""

import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.check import edited_meanwhile
from ttchop.engine.caches.link_cache import LinkCache, explained
from ttchop.engine.caches.reads_check import ReadsCheck
from ttchop.engine.caches.verdict_cache import RealValues
from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.results.visit import Trace, Visit
from ttchop.errors import ToolError
from ttchop.frontends.messages import CheckExport, DeviceLease, Exported, HashValues, MakeExport
from ttchop.records.capture import Capture
from ttchop.records.cause import normalize_message
from ttchop.records.depths import DEPTHS
from ttchop.records.export import Export
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.linking import Linked
from ttchop.records.manifest import Manifest
from ttchop.records.packing import pack, unpack_entry
from ttchop.records.vetted import in_both
from ttchop_cache import key_of
from ttchop_cache.digests import Key

_VIEWS = {f"stablehlo.{name}" for name in ("reshape", "broadcast_in_dim", "transpose", "slice")}


class ExportCache:
    """Returns each call's export from the store, or has the model's worker make it and stores the result.

    The module key covers what the forward pass showed on the CPU. An export may read more than that, so a
    stored one is also checked: its files and variables here, and its code and state by the worker. Calls are
    given by their index in the capture.

    Calls with one key can still differ on the device. They share an export if the exports of their callers
    show the same ops in them, which holds for layers that differ in an index alone, or else if the export is
    valid for both.
    """

    def __init__(self, build: ModelBuild, worker: LoadedModel, capture: Capture) -> None:
        self.missed: list[int] = []  # the calls whose key had no export in the store
        self._build = build
        self._store = build.session.store
        self._state = build.state
        self._folder = build.spec.folder
        self.worker = worker
        self._calls = capture.calls
        self._uses_store = build.session.settings.use_cache and not capture.manifest.blind
        self._reads = ReadsCheck(capture, self._store, self._folder)
        self._links = LinkCache(build, capture, self._uses_store, self._reads)
        self._whole = build.spec.options.no_link
        self._model_vetted = capture.vetted
        self._chosen: dict[int, Exported] = {}  # by call
        self._variants: dict[Key, list[Exported]] = {}  # by module key
        self._by_trace: dict[tuple[Key, Trace], Exported] = {}

    def export(self, call: int, above: Visit | None = None) -> Exported:
        """Returns a call's export, whose blobs are in the store. `above` is the visit that led to it."""
        if call not in self._chosen:
            key = self._calls[call].key
            trace = above.trace_of(self._calls[call].path) if above else None
            found = None if trace is None else self._by_trace.get((key, trace))
            with self._state.timing("export"):
                found = found or self._alike(call)
                self._chosen[call] = found = found or self._new_variant(call)
            if trace is not None:
                self._by_trace[key, trace] = found
        return self._chosen[call]

    def real_values(self, call: int) -> list[RealValues]:
        """Returns the call's own inputs and weights, for each graph of its export.

        Writing them takes another export, which is made only if some test lacks its verdict.
        """
        key = self._calls[call].key
        graphs = self._chosen[call].export.graphs
        values = self.worker.ask(HashValues(call), str)

        @cache
        def folder() -> Path:
            made = tempfile.mkdtemp(dir=self._build.session.scratch)
            with self._state.timing("export"):
                again = self._make(call, self._whole, samples=made).export
            if [graph.program for graph in again.graphs] != [graph.program for graph in graphs]:
                raise ToolError(f"{self._calls[call].path} gave other graphs when it was traced again")
            return Path(made)

        def file(index: int) -> Path:
            return folder() / str(index)

        return [RealValues(f"{key} {values} {index}", partial(file, index)) for index in range(len(graphs))]

    def _alike(self, call: int) -> Exported | None:
        """Returns an export of this build that holds for this call too."""
        for one in self._variants.get(self._calls[call].key, ()):
            # One that died or hung cannot be checked. It is a failure, and would cost as much again.
            if one.export.error and not one.export.reads:
                return one
            if one.export.reads and not self._check(call, one.export).stale:
                return one
        return None

    def _check(self, call: int, export: Export) -> Exported:
        checked: Exported = self.worker.ask(CheckExport(call, export), Exported)
        return checked

    def _new_variant(self, call: int) -> Exported:
        """Loads or makes an export for a call that can share none. A key's variants are stored apart."""
        key = self._calls[call].key
        variants = self._variants.setdefault(key, [])
        variant = key_of({"module": key, "variant": str(len(variants))}) if variants else key
        if self._whole and self._links.children(call):
            variant = key_of({"whole": variant})
        stored_as = self._reads.key(variant, call)
        self._state.used.add(("export", stored_as))
        with ExitStack() as stack:
            if self._uses_store:
                with self._state.clock.waiting():  # another model may be making it
                    stack.enter_context(self._build.session.work.lock(("export", stored_as)))
            variants.append(self._load_or_make(call, stored_as))
        self._state.read.merge(Manifest(searches=variants[-1].searches))
        self._state.vetted = in_both(self._state.vetted, variants[-1].export.vetted)
        return variants[-1]

    def _load_or_make(self, call: int, key: Key) -> Exported:
        settings, state = self._build.session.settings, self._state
        work, numbers = self._build.session.work, state.log.exports
        hit = self._load(call, key) if self._uses_store else None
        links = not self._whole and bool(self._links.children(call))
        recheck = (hit is not None or links) and settings.wants_recheck()
        if hit and not recheck and not (settings.retry_failed and hit.export.error):
            numbers.setdefault(key, set()).add(number := work.number_of(("export", key)))
            state.log.calls[number] = work.calls[number]
            return hit

        path = self._calls[call].path
        made = self._make(call, whole=not links or (recheck and hit is not None))
        numbers.setdefault(key, set()).add(number := work.make(("export", key)))
        linked = made.linked or Linked()
        work.calls[number] = linked.traced + (not linked.from_skeleton), linked.calls
        state.log.calls[number] = work.calls[number]
        state.linking += explained(path, made.linked) if made.linked else []
        state.rechecked += recheck and (hit is not None or linked.calls > 0)
        if hit and self._contradicts(key, made.export, hit.export):
            self._store.withdraw("export", key)
            if recheck:
                self._links.withdraw(call)
                state.differences.append(f"the export of {path} came out otherwise")
        elif recheck and linked.calls:
            whole = self._make(call, whole=True)
            if _outcome(whole.export) != _outcome(made.export):
                self._links.withdraw(call)
                state.differences.append(f"the linked export of {path} differs from one whole trace")
                made = whole
        lasting = self._save(key, made)
        if made.linked:
            self._links.save(call, made.linked, lasting)
        return replace(made, blobs={}, linked=None)

    def _contradicts(self, key: Key, made: Export, hit: Export) -> bool:
        """Returns whether a new export differs from the hit, or from the shared cache's of the same reads."""
        shared = unpack_entry(self._store.get_shared("export", key), Export)
        alike = shared and made.reads and shared.reads == self._reads.stored(made.reads)
        copies = [hit, shared] if shared and alike else [hit]
        return any(_outcome(copy) != _outcome(made) for copy in copies)

    def _load(self, call: int, key: Key) -> Exported | None:
        """Returns the stored export if it is still valid. If not, the reasons join the build's causes."""
        export = unpack_entry(self._store.get("export", key), Export)
        if export is None:
            self.missed.append(call)
            return None
        reads, stale = self._reads.loaded(export.reads) if export.reads else (None, [])
        if reads is None:
            self._state.causes += stale
            return None
        checked = self._check(call, replace(export, reads=reads))
        if checked.stale:
            self._state.causes += checked.stale
            return None
        self._state.read.merge(reads.manifest)
        return checked

    def _make(self, call: int, whole: bool, samples: str | None = None) -> Exported:
        """Has the worker export a call, with the target taken from the tests if the export must open it."""
        target, lease = self._build.target, None
        with ExitStack() as stack:
            # Without a plugin there is no device to open, and any front end traces on the CPU.
            if FRONT_ENDS[self._build.front_end].opens_target and target.plugin:
                pool = self._build.session.pool(target, DEPTHS[self._build.spec.options.depth].runs)
                with self._state.clock.waiting():
                    lease = DeviceLease(target, stack.enter_context(pool.reserve_device()))
            listener = self._build.session.listener
            listener.waiting_for(f"the export of {self._calls[call].path}")
            stack.callback(listener.waiting_for, "")
            linking = None if whole else self._links.linking(call)
            made: Exported = self.worker.ask(MakeExport(call, samples, lease, linking), Exported)
        return made

    def _save(self, key: Key, made: Exported) -> bool:
        """Stores a new export. Returns False instead if what it read is unknown or has changed since."""
        for data in made.blobs.values():
            self._store.put_blob(data)
        if made.read:
            self._state.read.merge(made.read)
        export = made.export
        if export.reads is None or (made.read and edited_meanwhile(made.read, self._store, self._folder)):
            self._state.reusable = False
            return False
        if self._uses_store:
            stored = replace(export, reads=self._reads.stored(export.reads), model_vetted=self._model_vetted)
            self._store.put("export", key, pack(stored), stored.blobs())
        return True


def _outcome(export: Export) -> object:
    """Returns what a recheck compares of an export: its graphs and findings, and each op's origin.

    After a write to a tensor, torch makes its views anew at the line that next uses them, which a linked
    child knows nothing of. So the place of an op that may be a view does not count.
    """

    def origin(step: int, op: str = "") -> object:
        one = export.steps[step]
        site = replace(one.site, file="", line=0) if one.site and one.site.function else one.site
        return one.aten if op in _VIEWS else replace(one, site=site)

    graphs = [
        (
            replace(graph, ops=()),
            [(op.program, op.lines, [origin(n, op.program.op) for n in op.steps]) for op in graph.ops],
        )
        for graph in export.graphs
    ]
    fallbacks = [(one.torch_op, origin(one.step)) for one in export.fallbacks]
    untested = [(one.torch_op, one.reason, origin(one.step)) for one in export.untested]
    message = export.error and normalize_message(export.error.message)
    rest = replace(export, graphs=(), fallbacks=(), untested=(), breaks=(), error=None, steps=())
    rest = replace(rest, log=None, reads=None, notes=(), model_vetted=())
    return graphs, fallbacks, untested, [origin(one.step) for one in export.breaks], message, rest
