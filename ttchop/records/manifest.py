"""What a step read from outside itself. Its result holds only while all of this is unchanged."""

from msgspec import Struct


class Search(Struct, frozen=True):
    """Imports looked for in one folder, and the entries there that could have answered."""

    names: tuple[str, ...]
    found: tuple[str, ...]


class Manifest(Struct, kw_only=True, omit_defaults=True):
    """The files, folders, imports and variables that were read, each with its state at the time."""

    files: dict[str, str] = {}  # path -> state (deps/files.py)
    installed: dict[str, str] = {}  # the same for site-packages, where only `stat` is asked
    listings: dict[str, str] = {}  # folder -> digest of its names
    searches: dict[str, Search] = {}
    variables: dict[str, str] = {}  # name -> digest; never the value, which may be a secret
    cwd: str | None = None  # set if a relative path was used
    # Each file's stamp when it was read. Only `edited_meanwhile` uses it, to catch an edit that was undone.
    stamps: dict[str, str] = {}

    def merge(self, other: "Manifest") -> None:
        """Adds what a later step read. The earlier state wins, so that an edit between the two shows."""
        self.files = other.files | self.files
        self.installed = other.installed | self.installed
        self.listings = other.listings | self.listings
        self.variables = other.variables | self.variables
        self.stamps = other.stamps | self.stamps
        self.cwd = self.cwd or other.cwd
        for folder, search in other.searches.items():
            mine = self.searches.get(folder, search)
            self.searches[folder] = Search(
                tuple(sorted({*mine.names, *search.names})), tuple(sorted({*mine.found, *search.found}))
            )
