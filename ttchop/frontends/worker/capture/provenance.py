"""Lists what the model was made of, for `--explain` and for naming the cause in a diff."""

import os
import sys

from ttchop.deps import files
from ttchop.deps.installed import distribution
from ttchop.deps.ownership import SITE_ROOTS, display, owner, site_relative
from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.worker.code.source import Sources
from ttchop.records.manifest import Manifest
from ttchop.records.run import Provenance

# Parsing is for the model's own code, not for every file of a large library that is installed editable.
_MOST_PARSED = 200


def provenance(sources: Sources, recorder: Recorder, manifest: Manifest, libraries: list[str]) -> Provenance:
    """Returns the model's files, functions, packages and variables, each with a digest or a version.

    Large files are left out. The command adds them, as it has the store that remembers their digests.
    """
    found: dict[str, str] = {}
    functions: dict[str, str] = {}
    for path, state in manifest.files.items():
        shown = display(path, sources.folder)
        own = path in sources.parsed or len(recorder.sources) <= _MOST_PARSED
        if path in recorder.sources and own and (file := sources.file(path)):
            found[shown] = file.whole.digest
            functions |= {f"{shown}::{name}": value for name, value in file.digests.items()}
        elif state.startswith(files.CONTENT) and belongs_to_model(path, recorder, sources.folder):
            found[shown] = state.removeprefix(files.CONTENT)
    tops = sorted({name.partition(".")[0] for name in libraries})
    return Provenance(
        files=dict(sorted(found.items())),
        functions=dict(sorted(functions.items())),
        packages={name: one.version for name in tops if (one := distribution(name, list(SITE_ROOTS)))},
        variables={name: manifest.variables[name] for name in sorted(recorder.user_variables)},
    )


def belongs_to_model(path: str, recorder: Recorder, folder: str) -> bool:
    """Returns whether a file belongs to the model, and not to the machine."""
    in_folder = bool(folder) and path.startswith(folder + os.sep)
    return in_folder or path in recorder.sources or path in recorder.user_files


def imported_libraries(before: set[str]) -> list[str]:
    """Returns the installed modules that are imported now and are not in `before`."""
    paths = (
        (name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items())
    )
    return [
        name
        for name, path in paths
        if name not in before and isinstance(path, str) and site_relative(path) and owner(path) != "ttchop"
    ]
