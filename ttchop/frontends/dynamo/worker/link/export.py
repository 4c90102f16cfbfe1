"""An export whose children are linked, and whose parent dynamo reads."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import torch
from msgspec.structs import replace
from torch._dynamo.mutation_guard import GenerationTracker

from ttchop.deps.files import variable
from ttchop.errors import ToolError
from ttchop.frontends.dynamo.worker.link.calls import ChildCalls
from ttchop.frontends.dynamo.worker.link.compiler import LinkingBackend, UnlinkableError, meta_tensor
from ttchop.frontends.dynamo.worker.link.pieces import Filling, Pieces
from ttchop.frontends.dynamo.worker.link.recording import Draft
from ttchop.frontends.dynamo.worker.link.values import Refused
from ttchop.frontends.dynamo.worker.whole import WholeExport
from ttchop.frontends.worker.blame import call_for_model, causes_of
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code import kernels
from ttchop.frontends.worker.code.tree import ExecutedCode, collecting_code
from ttchop.frontends.worker.reuse import freshness
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.trace.account import CallAccount
from ttchop.frontends.worker.trace.lazy import LastGraph
from ttchop.frontends.worker.trace.origins import TraceOrigin, restored
from ttchop.frontends.worker.trace.tracer import PLAIN_CUTS
from ttchop.frontends.worker.trace.translation import is_model_code
from ttchop.ir.worker.graph import Graph
from ttchop.records.export import Export, Reads
from ttchop.records.linking import Linked, Missed, OpenCall, Piece, PieceArgument, Skeleton, Template
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import DEAD_CODE

# A call that computes, why it may be in no graph, and the results that need it.
_Missed = tuple[TraceOrigin, str, Iterable[int]]


class LinkedExport(WholeExport):
    """A trace that leaves its children's calls open, and fills them in as StableHLO.

    Whatever goes wrong in it, it asks for another try. So any error but a timeout is that of a whole trace.
    """

    linked: Linked

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self._plan.linking
        self.linked = Linked()
        self._pieces = Pieces(self._origins, self._placeholders)
        self._children = ChildCalls(
            self._plan.linking,
            self._call,
            self._tracer.translation,
            self._origins,
            self._reads_of,
            self._state_of,
        )
        self._backend = LinkingBackend(super()._prepare_backend(), self._children, self._lower)
        self._calls = self._backend.calls
        self._placeholders.graph_of = self._graph_of
        self._tensors_of = cache(self._placeholders_of)
        self._made: list[tuple[ModulePath, Template]] = []
        self._lowering: ExecutedCode = {}  # what ran as torch-xla traced those
        self._moving: ExecutedCode = {}  # what ran as the call's tensors were moved
        self._own_tensors = 0  # how many placeholders there were before the call
        self._skeleton_piece: Piece | None = None

    def run(self) -> Export:
        linked, children = self.linked, self._children
        try:
            export = super().run()
        except ToolError as error:  # one that linking did not cause comes again
            export = Export()
            self._try_again("whole", str(error).strip().rpartition("\n")[2])
        self.executed |= self._moving
        if export.error and (children.consulted or self._backend.without_parent):
            self._try_again("whole", "the linked trace failed")
        self.parts += [*children.consulted.values(), self._reads_of(self._lowering)]
        self.parts += filter(
            None, (one.later for one in dict.fromkeys(c.template for c in self._calls.values()))
        )
        linked.refused = children.reasons | children.refused | linked.refused
        linked.traced, linked.calls = len(self._made), len(self._calls)
        # What a kernel of the model's reads is in no part's state.
        if not any(
            is_model_code(code.co_filename) for code, _ in (kernels.EXECUTED | self._lowering).values()
        ):
            used = [*self._made, *((one.path, one.template) for one in self._calls.values())]
            for key, template in dict.fromkeys((children.children[path], one) for path, one in used):
                linked.templates.setdefault(key, []).append(template)
            # A skeleton gives back one graph and its untested calls, and so no fallback or graph break.
            plain = Export(graphs=export.graphs[:1], steps=export.steps, untested=export.untested)
            is_simple = replace(export, vetted=(), notes=()) == plain and not (
                self._tracer.cuts or linked.again
            )
            if is_simple and children.frames == 1 and children.starts_clean and self._skeleton_piece:
                linked.skeleton = self._skeleton(self._skeleton_piece)
        return export

    def _try_again(self, how: Any, why: str) -> None:
        """Asks for another try, unless one is asked for already."""
        if not self.linked.again:
            self.linked.again = how
            self.linked.notes += [f"it was traced whole, as {why}"] if how == "whole" else [why] * bool(why)

    def _prepare_backend(self) -> Callable[..., Any]:
        return self._backend

    def _to_device(self) -> Any:
        root = super()._to_device()
        # An export from the skeleton does this too, so it must not count against `starts_clean`.
        self._moving = dict(self.executed)
        self.executed.clear()
        return root

    def _last_graphs(self, root: Any) -> list[LastGraph]:
        self._backend.dummy = self._placeholders.new(torch.zeros(1), "constant", lambda: torch.zeros(1))
        self._own_tensors = len(self._placeholders.values)
        try:
            graphs = self._linked_graphs(root)
            if self._calls and len(self._tracer.cuts) > PLAIN_CUTS:  # they hand on a child's inner tensors
                self._refuse_all("the trace has too many graphs")
            written = self._written()
            if paths := [
                one.path for one in self._calls.values() if written.intersection(self._tensors_of(one.path))
            ]:
                raise UnlinkableError(dict.fromkeys(paths, "its parent writes to a tensor that it holds"))
        except Exception as error:
            for cause in causes_of(error):
                if isinstance(cause, UnlinkableError):
                    self.linked.refused |= self._children.with_their_like(cause.reasons)
                    self._try_again("linked", "")
            raise
        return graphs

    def _linked_graphs(self, root: Any) -> list[LastGraph]:
        return super()._last_graphs(root)

    def _missed(self, failed: bool) -> list[tuple[TraceOrigin, str]]:
        found = super()._missed(failed)
        if self._skeleton_piece:
            own = [(origin, reason, ()) for origin, reason in found]
            self._skeleton_piece = self._with_account(
                self._skeleton_piece, self._call.path, self._tracer.account, own
            )
        for call in self._calls.values():
            found += self._take_account(call.template.piece, call.path, call.used)
        return found

    def _with_account(
        self, piece: Piece, path: ModulePath, account: CallAccount, missed: Iterable[_Missed]
    ) -> Piece:
        """Returns a piece of the module at `path` with the account of its trace."""
        records = (
            Missed(self._origins.record(origin, path), origin.torch_op, reason, tuple(sorted(slots)))
            for origin, reason, slots in missed
        )
        return replace(piece, coverage=account.coverage(self._sources, path), missed=tuple(records))

    def _take_account(
        self, piece: Piece | None, path: ModulePath, used: set[int]
    ) -> list[tuple[TraceOrigin, str]]:
        """Adds what a piece covers to the trace's account. Returns what it misses with these results."""
        assert piece
        self._tracer.account.add_coverage(piece.coverage, path)
        missed = (one for one in piece.missed if used.isdisjoint(one.unless))
        return [(restored(one.origin, path)._replace(function=one.torch_op), one.reason) for one in missed]

    def _graph_of(self, tensors: Sequence[Any]) -> Graph:
        """Returns one of the trace's graphs, with its open calls filled."""
        if not self._calls:
            return self._placeholders.lowered(tensors)
        try:
            graph = self._pieces.traced(tensors)
        except Refused as refusal:
            self._refuse_all(refusal.restart_reason)
        if not self._tracer.cuts:
            own = {number: PieceArgument("tensor", number) for number in range(self._own_tensors)}
            with suppress(Refused):  # the export then stores no skeleton
                self._skeleton_piece = self._pieces.piece_of(graph, self._call.path, own)
        return self._filled(graph)

    def _filled(self, graph: Graph) -> Graph:
        fillings = {
            n: Filling(one.path, one.template, self._tensors_of(one.path)) for n, one in self._calls.items()
        }
        try:
            return self._pieces.linked(graph, fillings)
        except Refused as refusal:
            self._refuse_all(refusal.restart_reason)

    def _lower(
        self,
        path: ModulePath,
        template: Template,
        draft: Draft,
        compiled: Callable[..., Any],
        users: Mapping[Any, set[int]],
    ) -> None:
        """Has torch-xla trace a template's compiled graph, and completes the template."""
        tracer, account, holders = self._tracer, draft.reading.account, self._placeholders
        sources = {number: PieceArgument("tensor", n) for n, number in enumerate(self._tensors_of(path))}
        with tracer.apart(account):
            before = len(tracer.cuts), len(tracer.fallbacks)
            with tracer.unseen():
                sources |= {
                    len(holders.values) + n: PieceArgument("input", n) for n in range(len(draft.inputs))
                }
                inputs = [holders.new(meta_tensor(one.text), "input", lambda: None) for one in draft.inputs]
            with collecting_code(self._lowering):
                results = list(call_for_model(compiled, *inputs))
            if (len(tracer.cuts), len(tracer.fallbacks)) != before:
                raise UnlinkableError({path: "one of its ops needs the host"})
        with tracer.unseen():
            account.add_graph(results)
            try:
                piece = self._pieces.piece_of(self._pieces.traced(results), path, sources)
            except Refused as refusal:
                raise UnlinkableError({path: refusal.restart_reason}) from None
            missed: list[_Missed] = [
                (origin, reason, ()) for origin, reason in account.missed(self._origins.numbered)
            ]
            missed += [
                (origin, DEAD_CODE, slots) for origin, slots in tracer.nodes.take(draft.numbers, users)
            ]
            template.piece = self._with_account(piece, path, account, missed)
            template.later = self._reads_of({})
            template.variables = {
                name: variable(name, os.environ) for name in template.later.manifest.variables
            }
        self._children.templates[self._children.children[path]].insert(0, template)
        self._made.append((path, template))

    def _skeleton(self, piece: Piece) -> Skeleton:
        interfaces = list(dict.fromkeys(one.template.interface for one in self._calls.values()))
        calls = tuple(
            OpenCall(
                path=call.path,
                interface=interfaces.index(call.template.interface),
                number=number,
                needs={slot: call.template.needs[slot] for slot in call.used},
                written=call.written,
                foreign=call.foreign,
            )
            for number, call in self._calls.items()
        )
        modules = self._call.tree.modules
        return Skeleton(
            piece=piece,
            calls=calls,
            interfaces=tuple(interfaces),
            seams=self._backend.seams,
            written=tuple(self._written()),
            cache_results=self._cache_results,
            dynamic=tuple(
                path for path, one in modules.items() if type(one) in GenerationTracker.dynamic_classes
            ),
            refused=self.linked.refused,
            attributes_on_host=self._plan.attributes_on_host,
        )

    def _refuse_all(self, reason: str) -> NoReturn:
        raise UnlinkableError(dict.fromkeys(self._children.children, reason))

    def _placeholders_of(self, path: ModulePath) -> list[int]:
        return self.tensors.numbers_of(tensors_in(self._call.tree.modules[path]))

    def _reads_of(self, executed: ExecutedCode) -> Reads:
        return freshness.reads_of(executed, self._sources, self._recorder.manifest(), (), ())

    def _state_of(self, reads: Reads, call: LiveCall) -> freshness.State:
        with self._recorder.paused():
            return freshness.state_of(reads, call, self._sources, self._plan.provenance)
