"""Keeps the state of each of the user's paths that a process has used, and tells its inputs from its outputs.

A path counts with the state that it had when it was first used. One that the process wrote itself, such as a
download, counts with the state that it was left in, and a temporary one does not count. There are two
exceptions, as the next load would find something else there:

- a file whose content was read before it was written keeps that content;
- a file that the user's code found absent, and that was then written but never read, stays absent.
"""

import contextlib
import os
from pathlib import PurePath

from ttchop.deps import files
from ttchop.records.manifest import Manifest


class Ledger:
    """The files, links, times and listings that were used. Paths are absolute."""

    def __init__(self) -> None:
        self._first = Manifest()
        self._entries: dict[str, set[str]] = {}  # of each listed folder
        self._inodes: dict[tuple[int, int], set[str]] = {}
        self._written: set[str] = set()  # with links resolved
        self._inputs: set[str] = set()  # read before any write
        self._missed: set[str] = set()  # the user's code found them absent, and they were not read since
        self._used_after_writing: set[str] = set()

    def file(self, path: str, *, opened: bool, by_user: bool, seen: str | None = None) -> str | None:
        """Notes that a path was opened or asked about. Returns its state, if this is its first use.

        `seen` is its state at that time, if that was not just now.
        """
        first = self._first
        if is_output := self._is_output(path):
            self._used_after_writing.add(path)
            if opened:
                self._missed.discard(path)
            if not self._is_output(real := os.path.realpath(path)):  # only a link on the way is new
                self.file(real, opened=opened, by_user=by_user, seen=seen)
        is_new = not is_output and path not in first.files
        if is_new:
            stamp = files.stamp(path)
            first.files[path] = files.state(path) if seen in (None, stamp) else seen
            if stamp != files.ABSENT:
                first.stamps[path] = stamp
        if is_new or is_output:
            self._note_inodes(path)
        if not is_output and first.files[path] != files.ABSENT and opened:
            self._inputs.add(path)
        elif not is_output and first.files[path] == files.ABSENT and by_user:
            self._missed.add(path)
        return first.files[path] if is_new else None

    def source(self, path: str, stamp: str, state: str) -> None:
        """Notes a file that the caller has read and hashed."""
        if not self._is_output(path):
            self._first.stamps.setdefault(path, stamp)
            self._first.files.setdefault(path, state)
            self._note_inodes(path)
        self.file(path, opened=True, by_user=True)

    def link(self, path: str) -> None:
        """Notes where a path points, or that it is no link."""
        if path not in self._first.links:
            self._first.links[path] = files.link_target(path)

    def time(self, status: os.stat_result) -> None:
        """Notes that the time of a file was looked at, given the result of `stat`."""
        for path in self._inodes.get((status.st_dev, status.st_ino), ()):
            self._first.times.setdefault(path, files.times(path))

    def folder(self, path: str) -> None:
        """Notes that a folder was listed."""
        if path not in self._entries:
            self._entries[path] = set(files.entries(path))

    def write(self, path: str) -> None:
        """Notes that a file is written, through any links."""
        self._written.add(os.path.realpath(path))

    def make(self, path: str) -> None:
        """Notes that a folder or a link is made at a path, or that something is moved there."""
        self._written.add(_beside_links(path))

    def settle(self) -> None:
        """Lets the files so far count by their states alone, in a process that later builds fork from.

        A stamp shows an edit during one build. Kept for longer, a touch would be an edit during every build.
        """
        first = self._first
        for path, stamp in first.stamps.items():
            if files.stamp(path) != stamp and not self._is_output(path):
                first.files[path] = files.IN_DOUBT
        first.stamps.clear()

    def manifest(self) -> Manifest:
        """Returns the paths' states, by the rules above."""
        first, found = self._first, Manifest()
        found.stamps = dict(first.stamps)
        for path in [*first.files, *sorted(self._used_after_writing - first.files.keys())]:
            if not self._is_output(path):
                found.files[path] = first.files.get(path) or files.state(path)
                continue
            found.stamps.pop(path, None)
            if path in self._inputs:
                found.files[path] = first.files[path]
                found.rewritten.add(path)
                continue
            state = files.ABSENT if path in self._missed and os.path.isfile(path) else files.state(path)
            if state != files.ABSENT or path in first.files:
                found.files[path] = state
                found.written.add(path)
        for path, target in first.links.items():
            if path in found.files:
                found.links[path] = files.link_target(path) if path in found.written else target
        written_in = set(map(os.path.dirname, self._written))
        for path, times in first.times.items():
            if path in found.files:
                moved = path in found.written or os.path.realpath(path) in written_in
                found.times[path] = files.times(path) if moved else times
        for path, before in self._entries.items():
            if self._is_output(path) and not os.path.isdir(path):
                continue
            now = set(files.entries(path))
            own = all(self._is_output(os.path.join(path, entry.partition("/")[0])) for entry in now ^ before)
            found.listings[path] = files.listing_of(now if own else before)
        return found

    def _note_inodes(self, path: str) -> None:
        for status in (os.stat, os.lstat):
            with contextlib.suppress(OSError, ValueError):
                found = status(path)
                self._inodes.setdefault((found.st_dev, found.st_ino), set()).add(path)

    def _is_output(self, path: str) -> bool:
        """Returns whether this process wrote a path, or made a folder or a link that it leads through."""
        if not self._written:
            return False
        links = filter(os.path.islink, (path, *map(str, PurePath(path).parents)))
        forms = map(PurePath, {os.path.realpath(path), *map(_beside_links, links)})
        return any(str(one) in self._written for form in forms for one in (form, *form.parents))


def _beside_links(path: str) -> str:
    """Returns a path with links resolved in all but its last part."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
