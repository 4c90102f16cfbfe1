"""Find and read files of ready-made IR. It needs no jaxlib."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ttchop.deps import files
from ttchop.errors import InputError
from ttchop.ir.text import BYTECODE_MAGIC, UnreadableError, check_limits
from ttchop.records.manifest import Manifest

MAX_BYTES = 256 * 1024**2

_ENDINGS = (".mlir", ".mlirbc", ".stablehlo", ".shlo", ".vhlo", ".bc")
# tt-xla writes each graph once for each stage. The first of these is what its compiler was given.
_STAGES = ("shlo", "vhlo", "shlo_frontend", "shlo_compiler", "shlo_set_mesh_attr", "shlo_compiler_cleaned")
LATE_STAGES = ("ttir", "ttnn", "ttnn_runtime")
_STAGE = re.compile(rf"({'|'.join(sorted(_STAGES + LATE_STAGES, key=len, reverse=True))})_.+\.mlir")
_TIME = re.compile(r"_\d{13}(?=\.mlir$)")


def find_files(given: Sequence[str], manifest: Manifest) -> tuple[list[str], list[str]]:
    """The files, and notes on those left out. The folders that were searched go into `manifest`."""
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
    """Each folder under `top`, with the names of its IR files. Links are followed."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot search {error.filename}: {error.strerror}")

    seen = set()
    for folder, inner, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        # A build's own output must not become its next input. One made from a model is fair input.
        if real in seen or (folder != top and _made_from_ir(folder, names)):
            inner.clear()
            continue
        seen.add(real)
        # In an output folder, the rest are pieces of the modules' graphs.
        pieces = ("repro",) if "unique_modules.json" in names else ("failed_ops",) * ("irs" in inner)
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in pieces)
        wanted = sorted(name for name in names if name.endswith(_ENDINGS) and not name.startswith("."))
        for path in (folder, *wanted):
            if (shown := path.encode(errors="backslashreplace").decode()) != path:
                raise InputError(f"the name of {shown} is not UTF-8: rename it")
        manifest.listings[folder] = files.listing(folder)
        yield folder, wanted


def _made_from_ir(folder: str, names: list[str]) -> bool:
    if "run.json" not in names or "unique_modules.json" not in names:
        return False
    with open(os.path.join(folder, "unique_modules.json"), "rb") as file:
        return b'"front_end": "ir"' in file.read(1024**2)


def stage_of(folder: str, name: str) -> str | None:
    """For a file that tt-xla or ttchop dumped. Anyone else's is never taken for a copy of another."""
    dumped = os.path.basename(folder) == "irs" or _TIME.search(name)
    return found[1] if dumped and (found := _STAGE.fullmatch(name)) else None


def one_stage(folder: str, names: list[str]) -> list[str]:
    """Of a dump, the stage that holds the most graphs, and StableHLO if there is any."""
    stages = {name: stage for name in names if (stage := stage_of(folder, name))}
    counts = Counter(stages.values())
    best = max(_STAGES + LATE_STAGES, key=lambda stage: (stage in _STAGES and counts[stage], counts[stage]))
    return [name for name in names if stages.get(name, best) == best]


def name_parts(shown: str) -> list[str]:
    """A file's path as that of a module. A dump's time is left out, so that two dumps can be compared."""
    return os.path.splitext(_TIME.sub("", shown))[0].replace(".", "_").split(os.sep)


def too_large(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > MAX_BYTES


def read_file(path: str) -> str | bytes:
    """Text, or bytecode."""
    try:
        if not os.path.isfile(path):
            raise UnreadableError("it is not a regular file")
        if too_large(path):
            raise UnreadableError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with open(path, "rb") as file:
            data = file.read()
        if data.startswith(BYTECODE_MAGIC):
            return data
        text = data.decode().removeprefix("\ufeff")
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableError("it is neither UTF-8 nor bytecode", line) from None
    check_limits(text)
    return text
