"""Checks what a trace read from disk. frontends/worker/reuse/freshness.py has the whole rule for reuse."""

import secrets

from msgspec.structs import replace

from ttchop.deps import files
from ttchop.deps.anchors import anchored, located
from ttchop.deps.ownership import site_relative
from ttchop.deps.portable import by_content, taken_over
from ttchop.records.capture import Capture
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import Store, digest, key_of
from ttchop_cache.digests import Key


class ReadsCheck:
    """Stores and checks the dependencies of one model's traces, in a form that holds on any machine.

    What the load read of installed code is the same for all of them, so it is in their keys. Models with
    other libraries then have entries of their own, as do models whose files run other code on import.
    """

    def __init__(self, capture: Capture, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._installed = _installed_digest(capture.manifest, store)
        self._imported = capture.imported
        self._users: set[int | None] = set()  # the calls within which the user's code ran on the CPU
        for index, call in reversed(list(enumerate(capture.calls))):
            if index in self._users or capture.groups[call.key].ran_users_code:
                self._users |= {index, call.caller}

    def key(self, key: Key, call: int) -> Key:
        """Returns the key under which a trace is stored. `call` is its place in the capture."""
        imported = self._imported if call in self._users else ""
        parts = {"trace": key, "installed": self._installed, "imported": imported}
        return key_of(parts) if self._installed or imported else key

    def stored(self, reads: Reads) -> Reads:
        """Returns a new trace's dependencies as they are stored."""
        return anchored(replace(reads, manifest=by_content(reads.manifest, self._store)))

    def loaded(self, stored: Reads) -> tuple[Reads | None, list[str]]:
        """Returns stored dependencies as this machine's own, or None and a line for each that has changed."""
        if (reads := located(stored, self._folder)) is None:
            return None, []
        manifest, stale = taken_over(reads.manifest, self._store, self._folder)
        return None if stale else replace(reads, manifest=manifest), stale


def _installed_digest(load: Manifest, store: Store) -> str:
    """Returns a digest of the installed files, folders and imports that a load read, listed or found.

    What was absent is left out: a load that finds it gives another digest. The user's own native code counts
    too, as nothing tells whether a trace ran it.
    """
    found = [f"{name}/ {state}" for path, state in load.listings.items() if (name := site_relative(path))]
    for folder, search in load.searches.items():
        if site_relative(folder + "/") is not None:
            found += [name for name in search.found if not name.endswith(files.INSTALL_MARKS)]
    native = {path: state for path, state in load.files.items() if path.endswith((".so", ".pyc"))}
    for path, state in (load.installed | native).items():
        name = path.rpartition("/")[2] if path in native else site_relative(path)
        # The rest of a package's metadata is the installer's, and differs by machine.
        if (
            name
            and state != files.ABSENT
            and ("-info/" not in name or name.endswith(("METADATA", "PKG-INFO")))
        ):
            found.append(f"{name} {_content(path, state, store)}")

    return digest(ascii(sorted(found)).encode()) if found else ""


def _content(path: str, state: str, store: Store) -> str:
    """Returns a file's state by content. If that is not known, as after an edit, it equals no other."""
    if not files.is_file_stamp(state):
        return secrets.token_hex(8) if state == files.IN_DOUBT else state.removeprefix(files.CONTENT)
    if content := state.partition(" ")[2]:
        return content
    return files.content_digest(path, store) if files.stamp_holds(path, state) else secrets.token_hex(8)
