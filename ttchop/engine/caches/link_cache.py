"""The cache of templates and skeletons, and the choice of the children that get a template."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ttchop.engine.caches.reads_check import ReadsCheck
from ttchop.engine.context.model_build import ModelBuild
from ttchop.records.capture import Capture
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.linking import Linked, Linking, Skeleton, Template
from ttchop.records.module_paths import ModulePath, is_within
from ttchop.records.packing import pack, unpack_entry
from ttchop.text import count
from ttchop_cache import key_of
from ttchop_cache.digests import Key

# A template costs about as much as tracing so many ATen calls inline, and must be able to save more.
_TEMPLATE_COST = 24
_MOST_KEYS = 4  # a module that is called in more ways would need a template for each
_SPARE_TEMPLATES = 4  # under one key, besides those that the latest export used


class LinkCache:
    """Brings an export the parts that are stored for it, and stores those that it made.

    The files and variables that a stored part read are checked here, and the rest by the worker.
    """

    def __init__(self, build: ModelBuild, capture: Capture, uses_store: bool, reads: ReadsCheck) -> None:
        options = build.spec.options
        self._links = FRONT_ENDS[build.front_end].links and not options.backward
        self._subject = build.spec.subject
        self._capture = capture
        self._store = build.session.store if uses_store else None
        self._reads = reads
        self._templates: dict[Key, list[Template]] = {}
        self._children: dict[int, dict[ModulePath, Key]] = {}  # by call

    def children(self, call: int) -> dict[ModulePath, Key]:
        """Returns the modules below a call that may get a template, each with the key of its templates."""
        if call not in self._children:
            found = linkable_children(self._capture, call) if self._links else {}
            self._children[call] = {path: self._key_of(calls) for path, calls in found.items()}
        return self._children[call]

    def linking(self, call: int) -> Linking | None:
        """Returns what a call's export is to be linked with, or None if linking could save nothing."""
        if not (children := self.children(call)):
            return None
        for key in set(children.values()) - self._templates.keys():
            stored = unpack_entry(self._get("template", key), list[Template]) or []
            self._templates[key] = list(filter(None, map(self._loaded, stored)))
        skeleton = unpack_entry(self._get("skeleton", self._skeleton_key(call)), Skeleton)
        reads = skeleton and skeleton.reads and self._reads.loaded(skeleton.reads)[0]
        return Linking(
            children=children,
            templates={key: self._templates[key] for key in children.values()},
            skeleton=replace(skeleton, reads=reads) if skeleton and reads else None,
        )

    def save(self, call: int, linked: Linked, lasting: bool) -> None:
        """Keeps an export's parts for this build, and with `lasting` for later ones too."""
        store = self._store if lasting else None
        for key, used in linked.templates.items():
            known = {pack(one): one for one in self._templates[key][:_SPARE_TEMPLATES]}
            latest = {pack(one): one for one in used}
            self._templates[key] = list((latest | known).values())
            if store and latest.keys() - known.keys():
                store.put("template", key, pack(list(map(self._stored, self._templates[key]))), share=False)
        if store and (skeleton := linked.skeleton) and skeleton.reads:
            skeleton = replace(skeleton, reads=self._reads.stored(skeleton.reads))
            store.put("skeleton", self._skeleton_key(call), pack(skeleton), share=False)

    def withdraw(self, call: int) -> None:
        """Forgets the parts of a call's export, which has turned out wrong."""
        keys = set(self.children(call).values())
        self._templates |= {key: [] for key in keys}
        for kind, key in [("skeleton", self._skeleton_key(call)), *(("template", key) for key in keys)]:
            if self._store:
                self._store.withdraw(kind, key, share=False)

    def _get(self, kind: str, key: Key) -> bytes | None:
        return self._store.get(kind, key, share=False) if self._store else None

    def _stored(self, template: Template) -> Template:
        assert template.later
        return replace(
            template, reads=self._reads.stored(template.reads), later=self._reads.stored(template.later)
        )

    def _loaded(self, stored: Template) -> Template | None:
        reads, later = (one and self._reads.loaded(one)[0] for one in (stored.reads, stored.later))
        return replace(stored, reads=reads, later=later) if reads and later else None

    def _key_of(self, calls: list[int]) -> Key:
        keys = {self._reads.key(self._capture.calls[call].key, call) for call in calls}
        return key_of({"modules": " ".join(sorted(keys))})

    def _skeleton_key(self, call: int) -> Key:
        """Returns a call's module key without what an edit to a child changes, for this model alone."""
        found = self._capture.calls[call]
        parts = self._capture.groups[found.key].parts
        kept = {name: value for name, value in parts.items() if name not in ("aten", "children", "outputs")}
        return self._reads.key(key_of(kept | {"model": self._subject, "path": found.path}), call)


def explained(path: ModulePath, linked: Linked) -> list[str]:
    """Returns the lines in which `--explain` says how a module's export was linked."""
    how = "made from its stored skeleton" if linked.from_skeleton else "traced"
    counts = f"{count(linked.calls, 'call')} linked and {count(linked.traced, 'template')} traced"
    lines = [f"{path} was {how}, with {counts}"]
    lines += [f"{path}: {note}" for note in linked.notes]
    by_reason: dict[str, list[ModulePath]] = {}
    for child, reason in linked.refused.items():
        by_reason.setdefault(reason, []).append(child)
    for reason, (first, *others) in by_reason.items():
        which = f"{first} and {len(others)} more were" if others else f"{first} was"
        lines.append(f"{which} traced inline: {reason}")
    return lines


def linkable_children(capture: Capture, call: int) -> dict[ModulePath, list[int]]:
    """Returns the modules below a call that may get a template, each with one call for each of its keys.

    Dynamo links the outermost of them, and those within only if it must trace that one inline. A module is
    worth a template if it is repeated, or if it could be edited and leave much else unchanged. A single
    module is passed over if more is saved by the repeats within it. So is a library's that calls the user's
    code, as each edit to that would trace all of it again.
    """
    below = list(_calls_below(capture, call))
    sizes = {key: group.aten.count(b" = ") for key, group in capture.groups.items()}
    counts = Counter(capture.calls[index].key for index in below)
    saved = dict.fromkeys([call, *below], 0)  # the ATen calls that repeats save within each call
    above_users = set()  # the calls that lead to the user's code
    for index in reversed(below):
        one = capture.calls[index]
        if _has_code(capture, one.key) and (counts[one.key] - 1) * sizes[one.key] >= 2 * _TEMPLATE_COST:
            saved[index] = sizes[one.key]
        assert one.caller is not None
        saved[one.caller] += saved[index]
        if index in above_users or capture.groups[one.key].ran_users_code:
            above_users.add(one.caller)
    base, total = capture.calls[call].path, sizes[capture.calls[call].key]
    keys: dict[ModulePath, dict[Key, int]] = {}
    wanted = set()
    for index in below:
        one = capture.calls[index]
        keys.setdefault(one.path, {}).setdefault(one.key, index)
        size = sizes[one.key]
        lasts = size >= 2 * _TEMPLATE_COST and index not in above_users
        repeated = (counts[one.key] - 1) * size >= 2 * _TEMPLATE_COST
        single = (
            total - size >= 3 * _TEMPLATE_COST
            and 2 * saved[index] < size
            and (capture.groups[one.key].ran_users_code or lasts)
        )
        if (
            _has_code(capture, one.key)
            and one.path != base
            and is_within(one.path, base)
            and (repeated or single)
        ):
            wanted.add(one.path)
    return {
        path: list(found.values())
        for path, found in keys.items()
        if path in wanted and len(found) <= _MOST_KEYS
    }


def _has_code(capture: Capture, key: Key) -> bool:
    """Returns whether dynamo reads a module's code. One of torch's own layers is a single node to it."""
    return not capture.groups[key].parts.get("class", "").startswith("torch.")


def _calls_below(capture: Capture, call: int) -> Iterator[int]:
    """Yields the calls that a call leads to. They follow it in the capture, callers first."""
    inside: set[int | None] = {call}
    for index in range(call + 1, len(capture.calls)):
        if capture.calls[index].caller not in inside:
            return
        inside.add(index)
        yield index
