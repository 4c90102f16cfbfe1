"""An export from a stored skeleton. Dynamo reads only the children that have no template, and each alone."""

from typing import Any

from torch._dynamo import variables
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.mutation_guard import GenerationTracker

from ttchop.frontends.dynamo.worker.link.calls import LinkedCall, reason_in
from ttchop.frontends.dynamo.worker.link.changes import may_reach
from ttchop.frontends.dynamo.worker.link.compiler import require_linkable
from ttchop.frontends.dynamo.worker.link.export import LinkedExport
from ttchop.frontends.dynamo.worker.link.parents import StoredParent, open_call
from ttchop.frontends.dynamo.worker.link.values import refuse
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Dynamo, inline_in_callers
from ttchop.frontends.worker.trace.lazy import LastGraph
from ttchop.frontends.worker.trace.origins import TraceOrigin
from ttchop.frontends.worker.trace.placeholders import TracedGraph
from ttchop.records.linking import OpenCall, Shape, Skeleton

_ANY_TENSOR = Shape("tensor", '["float32",[],[],0,false,false]')


def _instead_of_parent(children: tuple[Any, ...]) -> None:
    """Marks the place in dynamo's frame at which the children are called."""


class RelinkedExport(LinkedExport):
    """A linked export whose skeleton is known to hold, if each child keeps its interface."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self._plan.linking and self._plan.linking.skeleton
        self._stored: Skeleton = self._plan.linking.skeleton
        self._cache_results = self._stored.cache_results
        self._backend.without_parent = self.linked.from_skeleton = True
        self.linked.refused = dict(self._stored.refused)
        self.parts += filter(None, [self._stored.reads])
        inline_in_callers(_instead_of_parent)
        Dynamo.INLINE_CALL.wrap(self._inline)

    def _try_again(self, how: Any, why: str) -> None:
        super()._try_again("linked", why if how == "linked" else "")

    def _linked_graphs(self, root: Any) -> list[LastGraph]:
        # Within a frame of dynamo's, all is as it was when the templates' states were taken.
        for path in self._stored.dynamic:
            GenerationTracker.mark_class_dynamic(type(self._call.tree.modules[path]))
        modules = tuple(self._call.tree.modules[one.path] for one in self._stored.calls)
        self._trace(lambda: self._call_compiled(wrap_inline(_instead_of_parent), modules))
        if len(self._calls) != len(self._stored.calls):
            refuse("dynamo did not come to its children")
        for stored, call in zip(self._stored.calls, self._calls.values(), strict=True):
            if not stored.needs.items() <= call.template.needs.items():
                self._give_up(stored, "its results come from other inputs")
        require_linkable([(call, self._stored.seams) for call in self._calls.values()])
        graph = self._pieces.graph_of(self._stored.piece, self._call.path)
        return [(TracedGraph(self._filled(graph), self._placeholders), [])]

    def _written(self) -> set[int]:
        return set(self._stored.written)

    def _missed(self, failed: bool) -> list[tuple[TraceOrigin, str]]:
        return super()._missed(failed) + self._take_account(self._stored.piece, self._call.path, set())

    def _inline(self, inline: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if getattr(function, "fn", None) is not _instead_of_parent:
            return call_for_model(inline, translator, function, args, kwargs)
        for stored, module in zip(self._stored.calls, args[0].items, strict=True):
            try:
                with self._tracer.translation.within(stored.path), self._children.within_call():
                    self._children.frame.calls[stored.number] = self._fill(translator, stored, module)
            except Exception as error:
                self._give_up(stored, reason_in(error))
        open_call(translator, [], -1, _ANY_TENSOR)  # dynamo gives its backend no empty graph
        return variables.ConstantVariable.create(None)

    def _fill(self, translator: Any, stored: OpenCall, module: Any) -> LinkedCall:
        """Finds or records the template for an open call. Refuses one that the parent would notice."""
        children, interface = self._children, self._stored.interfaces[stored.interface]
        if stored.path not in children.children:
            refuse("it is not linked any more")

        def forward(args: list[Any], kwargs: dict[str, Any]) -> Any:
            if not isinstance(child := module.realize(), variables.NNModuleVariable):
                refuse("dynamo treats it as a plain object")
            return call_for_model(
                child.var_getattr(translator, "forward").call_function, translator, args, kwargs
            )

        found = children.template_for(stored.path, lambda one: one == interface)
        template, state = found or children.record(
            translator, stored.path, StoredParent(translator, interface), forward
        )
        if template.interface != interface:
            refuse("its interface changed")
        if may_reach(stored.foreign, template.reads, state):
            refuse("it may read something that its parent changes")
        return LinkedCall(stored.path, template, used=set(stored.needs), written=stored.written)

    def _give_up(self, call: OpenCall, reason: str) -> None:
        self._try_again("linked", f"it was read again because of {call.path}: {reason}")
        raise RuntimeError(reason)
