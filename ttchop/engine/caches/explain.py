"""Explains why a build had work to do, with one line for each cause."""

from collections.abc import Iterator, Mapping

from ttchop.deps.files import ABSENT
from ttchop.engine.caches.keys import BuildParts
from ttchop.records.capture import FUNCTION_PART, IMPORTED, Capture
from ttchop.records.packing import pack, unpack
from ttchop.records.run import Provenance
from ttchop_cache import digest
from ttchop_cache.digests import Key

# The parts of a module key that an explanation names, the most telling first.
_MODULE_PARTS = {
    "class": "its class",
    "inputs": "its inputs",
    "attributes": "its attributes",
    "weights": "the shapes or types of its weights",
    "aten": "its ATen calls",
}


def changed_parts(before: BuildParts, now: BuildParts) -> Iterator[str]:
    """Yields a line for each part of the build key that differs."""
    for name, old, new in _differing(before.settings, now.settings):
        yield f"{name} changed: {old} -> {new}"
    # Another target or front end runs other modules, which is no change of the code.
    if any(before.code[step] != now.code[step] for step in before.code.keys() & now.code.keys()):
        yield "ttchop's own code changed"
    for name, old, new in _differing(before.variables, now.variables):
        how = "is now set" if old == ABSENT else "is unset" if new == ABSENT else "changed"
        yield f"variable {name} {how}"


def changed_code(before: Provenance, now: Provenance) -> Iterator[str]:
    """Yields a line for each function of the user's that was edited."""
    for name in sorted(before.functions.keys() & now.functions.keys()):
        if before.functions[name] != now.functions[name]:
            yield f"function {name} changed"


def module_digests(capture: Capture) -> bytes:
    """Encodes, for each module path, the parts of its first call's key. `changed_modules` reads them."""
    by_key = {key: _digests(capture, key) for key in capture.groups}
    by_path = {call.path: by_key[call.key] for call in reversed(capture.calls)}
    return pack(by_path)


def changed_modules(before: bytes, capture: Capture, missed: list[int]) -> Iterator[str]:
    """Yields why the `missed` calls had no export, unless an edited function or a callee accounts for it."""
    from ttchop.frontends.toolchain import PACKAGES

    old = unpack(before, dict[str, dict[str, str]])
    for call in (capture.calls[index] for index in missed):
        if call.path not in old:
            yield f"module {call.path} is new"
            continue
        parts = _digests(capture, call.key)
        differing = [name for name in parts if parts[name] != old[call.path].get(name)]
        yield from (f"package {name} changed" for name in PACKAGES if name in differing)
        if any(name.startswith(FUNCTION_PART) or name == "children" for name in differing):
            continue
        if reason := next((words for name, words in _MODULE_PARTS.items() if name in differing), None):
            yield f"module {call.path}: {reason} changed"
        elif differing == ["imported"]:
            yield f"{IMPORTED} changed"


def _digests(capture: Capture, key: Key) -> dict[str, str]:
    return part_digests(capture.groups[key].parts) | {"imported": capture.imported}


def _differing(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yields each name whose value differs, with the old value and the new."""
    for name in sorted(before.keys() | now.keys()):
        old, new = before.get(name, ABSENT), now.get(name, ABSENT)
        if old != new:
            yield name, old, new


def part_digests(parts: Mapping[str, str]) -> dict[str, str]:
    """Replaces each part by its digest. A part holds the values of arguments, which may be secrets."""
    return {name: digest(value.encode(errors="surrogatepass")) for name, value in parts.items()}
