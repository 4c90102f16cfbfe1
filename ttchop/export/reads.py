"""What an export used beyond its module key: code that runs only on the XLA device, and what that names."""

from ttchop.capture.calls import Pass
from ttchop.capture.tree import Ran
from ttchop.reads.places import owner, site_relative
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest


def diverges(ran: Ran, captured: Pass) -> bool:
    """Whether a function of the user's asks which device it is on, or did not run on the CPU at all."""
    return any(
        function.asks_device or id(code) not in captured.ran
        for code, _ in ran.values()
        for function in captured.sources.functions(code)
    )


def reads_of(ran: Ran, captured: Pass, manifest: Manifest) -> Reads:
    names: dict[str, set[str]] = {}
    functions, libraries = set(), set()
    for code, space in ran.values():
        whose = owner(code.co_filename)
        if whose in ("user", "library") and isinstance(module := space.get("__name__"), str):
            names.setdefault(module, set()).update(code.co_names)
            functions |= {f"{module}::{one.name}" for one in captured.sources.functions(code)}
            libraries.add(site_relative(code.co_filename))
    has_paths = manifest.files or manifest.listings or manifest.searches
    return Reads(
        names={module: tuple(sorted(found)) for module, found in sorted(names.items())},
        functions=tuple(sorted(functions)),
        libraries=tuple(sorted(filter(None, libraries))),
        manifest=manifest,
        folder=captured.sources.folder if has_paths else None,
    )
