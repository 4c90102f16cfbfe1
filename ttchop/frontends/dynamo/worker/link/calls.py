"""Decides, as dynamo comes to each call of a child, whether a template stands for it or it is traced inline.

A template holds for a call if the arguments have its shapes, the indexes that it looked at are the same, and
so is all the state that its code could reach (reuse/freshness.py). That state is the real one, so the child
must not be able to reach what its parent has changed (changes.py).
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
from torch._dynamo import variables
from torch._dynamo.exc import RestartAnalysis, TorchDynamoException
from torch._dynamo.mutation_guard import is_dynamic_nn_module
from torch._dynamo.variables import ctx_manager

from ttchop.deps.files import variable
from ttchop.frontends.dynamo.worker.link.changes import Changes
from ttchop.frontends.dynamo.worker.link.parents import Parent, RealParent
from ttchop.frontends.dynamo.worker.link.recording import Draft, Recording, context_of
from ttchop.frontends.dynamo.worker.link.values import Refused, classes_in, refuse
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code.tree import ExecutedCode
from ttchop.frontends.worker.patches import Dynamo
from ttchop.frontends.worker.reuse.freshness import State
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.trace.origins import OriginTable
from ttchop.frontends.worker.trace.translation import Translation, is_model_code
from ttchop.records.export import Reads
from ttchop.records.linking import Interface, Linking, Template
from ttchop.records.module_paths import ModulePath
from ttchop_cache.digests import Key

_MOST_RESTARTS = 12  # each costs what the parent took so far
# `context_of` shows what these do. Any other would not be in force when a template is compiled.
_KNOWN_BLOCKS = (
    *(ctx_manager.GradModeVariable, ctx_manager.AutocastModeVariable, ctx_manager.InferenceModeVariable),
    *(ctx_manager.NullContextVariable, variables.UserDefinedObjectVariable),
)


@dataclass(eq=False)
class LinkedCall:
    """A child's call for which a template stands."""

    path: ModulePath
    template: Template
    foreign: frozenset[str] = frozenset()  # see OpenCall
    results: dict[int, Any] = field(default_factory=dict)  # dynamo's tensors, by slot
    # These are known once the parent's graph is compiled.
    used: set[int] = field(default_factory=set)
    written: tuple[int, ...] = ()


@dataclass
class Frame:
    """One try of dynamo's at one frame. All of it is lost when dynamo starts again."""

    context: object
    calls: dict[int, LinkedCall] = field(default_factory=dict)  # by number
    drafts: dict[Template, tuple[ModulePath, Draft]] = field(default_factory=dict)
    changes: Changes = field(default_factory=Changes)
    states: dict[tuple[ModulePath, Template], State | None] = field(default_factory=dict)


class ChildCalls:
    """Takes over dynamo's calls of the children that may be linked, for the life of the process.

    `reads_of` gives the dependencies of the code that a child executed, and `state_of` their present state.
    """

    def __init__(
        self,
        linking: Linking,
        call: LiveCall,
        translation: Translation,
        origins: OriginTable,
        reads_of: Callable[[ExecutedCode], Reads],
        state_of: Callable[[Reads, LiveCall], State],
    ) -> None:
        self.templates: dict[Key, list[Template]] = defaultdict(list)  # those that are complete
        self.templates.update(linking.templates)
        self.refused = dict(linking.refused)
        self.reasons: dict[ModulePath, str] = {}  # for those that are refused anew at each call
        self.consulted: dict[int, Reads] = {}  # by id: of each template, also in a try that dynamo gave up
        self.frames = 0
        self.starts_clean = False  # none of the model's code had run before the first frame
        self.frame = Frame(None)
        self.children = linking.children
        self._call = call
        self._modules = call.tree.modules
        self._translation = translation
        self._origins = origins
        self._reads_of, self._state_of = reads_of, state_of
        self._indexes = _varying_integers(linking.children, call.tree.modules)
        self._recording: Recording | None = None
        self._within_call = False
        self._misfits: set[tuple[ModulePath, Interface]] = set()
        self._restarts = self._numbers = 0
        Dynamo.COMPILE_FRAME.wrap(self._compile)
        Dynamo.TRANSLATE.wrap(self._translate)
        Dynamo.INLINE_CALL.wrap(self._inline)
        Dynamo.MODULE_ATTRIBUTE.wrap(self._attribute)
        Dynamo.STORE_ATTRIBUTE.wrap(self._store)
        Dynamo.MUTATE.wrap(self._mutate)

    def template_for(
        self, path: ModulePath, fits: Callable[[Interface], bool]
    ) -> tuple[Template, State] | None:
        """Returns a template that holds for a child and whose interface fits, with the child's state."""
        key, indexes = self.children[path], self._indexes[path]
        drafts = [one for one, (first, _) in self.frame.drafts.items() if self.children[first] == key]
        for template in (*drafts, *self.templates[key]):
            if fits(template.interface) and template.pinned.items() <= indexes.items():
                if (path, template) not in self.frame.states:
                    state = self._state(path, template.reads, template.interface)
                    holds = state.labels == template.reads.state
                    holds &= template.interface.unspecialized == _unspecialized(self._modules[path])
                    holds &= all(
                        variable(name, os.environ) == was for name, was in template.variables.items()
                    )
                    self.frame.states[path, template] = state if holds else None
                if found := self.frame.states[path, template]:
                    self.consulted.setdefault(id(template.reads), template.reads)
                    return template, found
        return None

    def record(
        self, translator: Any, path: ModulePath, parent: Parent, forward: Callable[..., Any]
    ) -> tuple[Template, State]:
        """Has dynamo read a child's call through `forward`. Returns its template, and the child's state."""
        module, indexes = self._modules[path], self._indexes[path]
        record_of = partial(self._origins.record, base=path)
        self._recording = recording = Recording(
            translator, self._translation, parent, module, indexes, record_of
        )
        try:
            result = recording.run(forward)
        except Exception:  # dynamo may have learnt from it, as that a class is dynamic
            self._translation.reading.executed.update(recording.reading.executed)
            raise
        finally:
            self._recording = None
            reads = self._reads_of(recording.reading.executed)
            self.consulted[id(reads)] = reads
        draft, shared = recording.draft()
        interface = Interface(parent.arguments, tuple(recording.steps), result, _unspecialized(module))
        state = self._state(path, reads, interface)
        looked_at = indexes if interface.unspecialized else sorted(recording.looked_at)
        template = Template(
            interface=interface,
            reads=msgspec.structs.replace(reads, state=state.labels),
            pinned={place: indexes[place] for place in looked_at},
            shared=shared,
        )
        self.frame.drafts[template] = path, draft
        self.frame.states[path, template] = state
        return template, state

    @contextmanager
    def within_call(self) -> Iterator[None]:
        """Links no other call meanwhile."""
        self._within_call = True
        try:
            yield
        finally:
            self._within_call = False

    def with_their_like(self, reasons: Mapping[ModulePath, str]) -> dict[ModulePath, str]:
        """Returns the reasons for some children, also for each child that has the same templates."""
        by_key = {self.children[path]: reason for path, reason in reasons.items()}
        return {path: by_key[key] for path, key in self.children.items() if key in by_key}

    def _inline(self, inline: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Reads a call of a function, unless it is the `forward` of a child that can be linked."""
        path = self._translation.module()
        if self._is_linkable(translator, path, function, args):
            try:
                parent = self._parent(translator, path, args[1:], kwargs)
            except TorchDynamoException as error:
                self.reasons[path] = reason_in(error)
            else:

                def forward(given: list[Any], named: dict[str, Any]) -> Any:
                    return call_for_model(inline, translator, function, [args[0], *given], named)

                with self._inline_if_refused(translator, path):
                    return self._link(translator, path, parent, forward)
        return call_for_model(inline, translator, function, args, kwargs)

    def _is_linkable(self, translator: Any, path: ModulePath, function: Any, args: Any) -> bool:
        if path not in self.children or path in self.refused or self._within_call or not args:
            return False
        module = self._modules[path]
        is_forward = getattr(function, "fn", None) is type(module).forward
        if not is_forward or getattr(args[0].realize(), "value", None) is not module:
            return False
        if not isinstance(args[0].realize(), variables.NNModuleVariable):
            self.reasons[path] = "dynamo treats it as a plain object, as it does once a module is changed"
        elif self._restarts >= _MOST_RESTARTS:
            self.reasons[path] = "too many other children were refused"
        elif not all(tensor.is_xla for tensor in tensors_in(module)):
            self.reasons[path] = "it holds a tensor that stays on the host"
        elif not translator.output.is_root_tracer():
            self.reasons[path] = "it is called within a higher-order op"
        elif context_of(translator) != self.frame.context or not _has_known_blocks(translator):
            self.reasons[path] = "its parent has changed one of torch's modes"
        else:
            return True
        return False

    def _parent(self, translator: Any, path: ModulePath, args: Any, kwargs: Any) -> RealParent:
        self._numbers += 1
        return RealParent(
            translator, self._translation, self._numbers, self._indexes[path], list(args), kwargs
        )

    def _link(
        self, translator: Any, path: ModulePath, parent: RealParent, forward: Callable[..., Any]
    ) -> Any:
        """Returns the result of a child's call, which a template stands for from now on."""
        number = self._numbers

        def fits(interface: Interface) -> bool:
            return interface.arguments == parent.arguments and (path, interface) not in self._misfits

        if found := self.template_for(path, fits):
            template, state = found
            self._replay(path, template.interface, parent)
        else:
            template, state = self.record(translator, path, parent, forward)
        result = parent.take(template.interface.result)
        if context_of(translator) != self.frame.context:
            refuse("an object that it is given changes one of torch's modes")
        foreign = self.frame.changes.require_out_of_reach(
            translator, parent.side.slots, template.reads, state
        )
        self.frame.calls[number] = LinkedCall(path, template, foreign, parent.results)
        return result

    def _replay(self, path: ModulePath, interface: Interface, parent: RealParent) -> None:
        """Takes a template's steps on the real objects. Another answer has dynamo start again."""
        if any(parent.answer(step) != step for step in interface.steps):
            self._misfits.add((path, interface))
            refuse("")  # no reason, as the child can still get a template of its own

    @contextmanager
    def _inline_if_refused(self, translator: Any, path: ModulePath) -> Iterator[None]:
        """Has dynamo start its frame again if a call fails, and trace that child and its like inline."""
        try:
            with self.within_call():
                yield
        except Exception as error:  # if the model is to blame, it comes again inline
            if isinstance(error, RestartAnalysis) and not isinstance(error, Refused):
                raise
            if reason := reason_in(error):
                self.refused |= self.with_their_like({path: reason})
            self._restarts += 1
            translator.speculation_log.clear()  # it expects the next try to take the same way
            refuse(reason)

    def _state(self, path: ModulePath, reads: Reads, interface: Interface) -> State:
        """Returns the state of a child without its indexes, and of the classes that cross its edge."""
        module = self._modules[path]
        shapes = [interface.arguments, *(step.result for step in interface.steps), interface.result]
        call = replace(
            self._call, path=path, module=module, args=tuple(classes_in(shapes)), kwargs={}, used=[], roles={}
        )
        places = {place: place.partition(":") for place in self._indexes[path]}
        holders = {
            place: (vars(module.get_submodule(inner)), name) for place, (inner, _, name) in places.items()
        }
        for attributes, name in holders.values():
            attributes[name] = 0
        try:
            return self._state_of(reads, call)
        finally:
            for place, (attributes, name) in holders.items():
                attributes[name] = self._indexes[path][place]

    def _compile(self, compile_frame: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.frames:
            ran = list(self._translation.reading.executed.values())
            self.starts_clean = not any(is_model_code(code.co_filename) for code, _ in ran)
        self.frames += 1
        return call_for_model(compile_frame, *args, **kwargs)

    def _translate(self, translate: Callable[[Any], None], translator: Any) -> None:
        if translator is translator.output.root_tx:
            self.frame = Frame(context_of(translator))
        call_for_model(translate, translator)

    def _attribute(self, get: Any, module: Any, translator: Any, name: str) -> Any:
        value = call_for_model(get, module, translator, name)
        recording = self._recording
        return recording.attribute(module.value, name, value) if recording and recording.in_child else value

    def _store(self, store: Any, effects: Any, item: Any, name: str, value: Any) -> None:
        if self._recording and self._recording.in_child:
            self._recording.on_store(item, name)
        else:
            self.frame.changes.add(effects, item, name)
        call_for_model(store, effects, item, name, value)

    def _mutate(self, mutate: Any, effects: Any, item: Any) -> None:
        if self._recording and self._recording.in_child:
            self._recording.on_mutation(item)
        else:
            self.frame.changes.add(effects, item)
        call_for_model(mutate, effects, item)


def reason_in(error: Exception) -> str:
    """Returns why a call cannot be linked, given what was raised within it."""
    if isinstance(error, Refused):
        return str(error.restart_reason)
    return f"dynamo stops within it: {str(error).strip().partition(chr(10))[0] or type(error).__name__}"


def _varying_integers(
    children: Mapping[ModulePath, Key], modules: Mapping[ModulePath, Any]
) -> dict[ModulePath, dict[str, int]]:
    """Returns for each child the integer attributes, at any depth, in which it differs from its like."""
    found = {
        path: {
            f"{inner}:{name}": value
            for inner, module in modules[path].named_modules()
            for name, value in vars(module).items()
            if type(value) is int
        }
        for path in children
    }
    values: dict[tuple[Key, str], set[int]] = defaultdict(set)
    for path, integers in found.items():
        for place, value in integers.items():
            values[children[path], place].add(value)
    return {
        path: {place: value for place, value in integers.items() if len(values[children[path], place]) > 1}
        for path, integers in found.items()
    }


def _unspecialized(child: Any) -> str:
    return " ".join(f"{path}." for path, one in child.named_modules() if is_dynamic_nn_module(one, False))


def _has_known_blocks(translator: Any) -> bool:
    """Returns whether dynamo is within no `with` block but those that `context_of` tells of."""
    while translator:
        blocks = (one.with_context for one in translator.block_stack if one.with_context is not None)
        if not all(isinstance(one, _KNOWN_BLOCKS) for one in blocks):
            return False
        translator = translator.parent
    return True
