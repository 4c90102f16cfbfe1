"""Finds and reads files of ready-made IR. It needs no jaxlib."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ttchop.deps import files
from ttchop.errors import InputError
from ttchop.ir.text import BYTECODE_MAGIC, UnreadableError, check_limits
from ttchop.records.front_ends import IR_FILES
from ttchop.records.manifest import Manifest
from ttchop.text import decode

MAX_BYTES = 256 * 1024**2

_ENDINGS = (".mlir", ".mlirbc", ".stablehlo", ".shlo", ".vhlo", ".bc")
# tt-xla writes each graph once for each stage. The first of these is what its compiler was given.
_STAGES = ("shlo", "vhlo", "shlo_frontend", "shlo_compiler", "shlo_set_mesh_attr", "shlo_compiler_cleaned")
LATE_STAGES = ("ttir", "ttnn", "ttnn_runtime")
_STAGE = re.compile(rf"({'|'.join(sorted(_STAGES + LATE_STAGES, key=len, reverse=True))})_.+\.mlir")
_TIME = re.compile(r"_\d{13}(?=\.mlir$)")


def find_files(given: Sequence[str], manifest: Manifest) -> tuple[list[str], list[str]]:
    """Returns the IR files that these paths name or hold, and notes on those left out.

    The folders that were searched go into `manifest`.
    """
    found: list[str] = []
    left_out = 0
    for path in given:
        if not os.path.isdir(path):
            found.append(path)
            continue
        for folder, names in ir_folders(path, manifest):
            chosen = one_stage(folder, names)
            left_out += len(names) - len(chosen)
            found += [os.path.join(folder, name) for name in chosen]
    if not found:
        raise InputError(f"there is no file ending in {', '.join(_ENDINGS)} under {', '.join(given)}")
    notes = [f"Files left out, as they are other stages of the same graphs: {left_out}."] if left_out else []
    return list(dict.fromkeys(found)), notes


def ir_folders(top: str, manifest: Manifest) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder under `top`, with the names of its IR files. Links are followed."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot search {error.filename}: {error.strerror}")

    seen = set()
    for folder, inner, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        # The output of a build of IR must not become its next input. That of a model's build may.
        if real in seen or (folder != top and _made_from_ir(folder, names)):
            inner.clear()
            continue
        seen.add(real)
        pieces = _folder_of_pieces(inner, names)
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name != pieces)
        wanted = sorted(name for name in names if name.endswith(_ENDINGS) and not name.startswith("."))
        for path in (folder, *wanted):
            if (shown := path.encode(errors="backslashreplace").decode()) != path:
                raise InputError(f"the name of {shown} is not UTF-8: rename it")
        manifest.listings[folder] = files.listing(folder)
        yield folder, wanted


def _folder_of_pieces(folders: list[str], names: list[str]) -> str | None:
    """Returns the subfolder, in a build's output, that only has pieces of the graphs found elsewhere."""
    if "unique_modules.json" in names:
        return "repro"
    return "failed_ops" if "irs" in folders else None


def _made_from_ir(folder: str, names: list[str]) -> bool:
    """Returns whether a folder is the output of a build of IR files."""
    if "run.json" not in names or "unique_modules.json" not in names:
        return False
    with open(os.path.join(folder, "unique_modules.json"), "rb") as file:
        return f'"front_end": "{IR_FILES}"'.encode() in file.read(1024**2)


def stage_of(folder: str, name: str) -> str | None:
    """Returns the stage of a file that tt-xla or ttchop dumped, or None for any other file.

    Other files have no stage so that they are never taken for a copy of another.
    """
    dumped = os.path.basename(folder) == "irs" or _TIME.search(name)
    return found[1] if dumped and (found := _STAGE.fullmatch(name)) else None


def one_stage(folder: str, names: list[str]) -> list[str]:
    """Returns the names less the other stages of a dump.

    The stage that stays is the one with the most graphs, and a StableHLO stage if there is any.
    """
    stages = {name: stage for name in names if (stage := stage_of(folder, name))}
    counts = Counter(stages.values())
    best = max(_STAGES + LATE_STAGES, key=lambda stage: (stage in _STAGES and counts[stage], counts[stage]))
    return [name for name in names if stages.get(name, best) == best]


def name_parts(shown: str) -> list[str]:
    """Returns the parts of a file's module path. A dump's time is left out, so two dumps can be compared."""
    return os.path.splitext(_TIME.sub("", shown))[0].replace(".", "_").split(os.sep)


def too_large(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > MAX_BYTES


def read_file(path: str) -> str | bytes:
    """Returns a file's text, or its bytes if it is bytecode. Raises UnreadableError."""
    try:
        if not os.path.isfile(path):
            raise UnreadableError("it is not a regular file")
        if too_large(path):
            raise UnreadableError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with open(path, "rb") as file:
            data = file.read()
        if data.startswith(BYTECODE_MAGIC):
            return data
        text = decode(data)
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise UnreadableError("it is neither UTF-8 nor bytecode", line) from None
    check_limits(text)
    return text
