"""What a step read from outside itself. Its result holds only while all of this is unchanged."""

from msgspec import Struct
from msgspec.structs import replace


class Search(Struct, frozen=True):
    """Imports looked for in one folder, and the entries there that could have answered."""

    names: tuple[str, ...]
    found: tuple[str, ...]


class Manifest(Struct, kw_only=True, omit_defaults=True):
    """The files, folders, imports and variables that were read, each with its state at the time."""

    files: dict[str, str] = {}  # path -> state (deps/files.py)
    installed: dict[str, str] = {}  # the same for site-packages, where only `stat` is asked
    listings: dict[str, str] = {}  # folder -> digest of its entries
    links: dict[str, str] = {}  # path -> its target, or "" if it was found to be no link
    times: dict[str, str] = {}  # of the paths whose modification time was looked at
    searches: dict[str, Search] = {}
    variables: dict[str, str] = {}  # name -> digest; never the value, which may be a secret
    cwd: str | None = None  # set if a relative path was used
    # Each file's stamp when it was read. Only `edited_meanwhile` uses it, to catch an edit that was undone.
    stamps: dict[str, str] = {}
    # Those of `files` that the step wrote itself (deps/worker/ledger.py). It read a rewritten one first.
    written: set[str] = set()
    rewritten: set[str] = set()
    blind: bool = False  # native code may have read more, unseen, so the step's result is not stored

    def merge(self, other: "Manifest") -> None:
        """Adds what a later step read. The earlier state wins, so that an edit between the two shows.

        A file that both steps wrote has the later state.
        """
        again = self.written & other.written
        self.written = self.written | (other.written - self.files.keys())
        self.rewritten = self.rewritten | other.rewritten
        self.files = other.files | self.files | {path: other.files[path] for path in again}
        self.links = other.links | self.links
        self.times = other.times | self.times
        self.installed = other.installed | self.installed
        self.listings = other.listings | self.listings
        self.variables = other.variables | self.variables
        self.stamps = other.stamps | self.stamps
        self.cwd = self.cwd or other.cwd
        self.blind = self.blind or other.blind
        for folder, search in other.searches.items():
            mine = self.searches.get(folder, search)
            self.searches[folder] = Search(
                tuple(sorted({*mine.names, *search.names})), tuple(sorted({*mine.found, *search.found}))
            )

    def without(self, paths: set[str]) -> "Manifest":
        """Returns a copy that says nothing of these files."""

        def rest(states: dict[str, str]) -> dict[str, str]:
            return {path: state for path, state in states.items() if path not in paths}

        return replace(self, files=rest(self.files), links=rest(self.links), times=rest(self.times))
