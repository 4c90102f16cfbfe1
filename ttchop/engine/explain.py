"""Why a build had work to do: one line for each cause."""

from collections.abc import Iterator, Mapping

import msgspec

from ttchop.deps.files import ABSENT
from ttchop.engine.build_cache import CachedBuild
from ttchop.records.capture import Capture
from ttchop.records.run import Provenance
from ttchop_cache import digest

_MODULE_PARTS = {
    "class": "its class",
    "inputs": "its inputs",
    "attributes": "its attributes",
    "weights": "the shapes or types of its weights",
    "state": "what its code for the XLA device can read",
    "aten": "its ATen calls",
}
_TOOLCHAIN = ("torch", "torch-xla", "jaxlib")


def changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(before.keys() | now.keys()):
        old, new = before.get(name, ABSENT), now.get(name, ABSENT)
        if old == new:
            continue
        if name.startswith("variable "):  # never its value
            yield f"{name} {'is now set' if old == ABSENT else 'is unset' if new == ABSENT else 'changed'}"
        else:
            yield "ttchop's own code changed" if name == "ttchop" else f"{name} changed: {old} -> {new}"


def changed_code(before: Provenance, now: Provenance) -> Iterator[str]:
    for name in sorted(before.functions.keys() & now.functions.keys()):
        if before.functions[name] != now.functions[name]:
            yield f"function {name} changed"


def module_parts(capture: Capture) -> dict[str, dict[str, str]]:
    hidden = {key: _digests(group.parts) for key, group in capture.groups.items()}
    return {call.path: hidden[call.key] for call in reversed(capture.calls)}


def _digests(parts: Mapping[str, str]) -> dict[str, str]:
    """An argument is in its part by value, and may be a secret."""
    return {name: digest(value.encode()) for name, value in parts.items()}


def changed_modules(before: CachedBuild, capture: Capture, missed: list[int]) -> Iterator[str]:
    """For the exports that neither an edited function nor a module within them accounts for."""
    old = msgspec.msgpack.decode(before.modules, type=dict[str, dict[str, str]])
    for call in (capture.calls[index] for index in missed):
        parts = _digests(capture.groups[call.key].parts)
        if call.path not in old:
            yield f"module {call.path} is new"
            continue
        differing = [name for name in parts if parts[name] != old[call.path].get(name)]
        yield from (f"package {name} changed" for name in _TOOLCHAIN if name in differing)
        if not any(name.startswith("function ") or name == "children" for name in differing):
            reason = next((words for name, words in _MODULE_PARTS.items() if name in differing), None)
            yield from [f"module {call.path}: {reason} changed"] * bool(reason)
