"""Whether the model, the toolchain, the target or the options differ, and in what."""

import os
import re
from collections.abc import Iterator, Mapping

from ttchop.diff.record import Category, Cause, State
from ttchop.records.front_ends import ORIGINAL
from ttchop.records.module_paths import ROOT
from ttchop.records.options import PATH_OPTIONS, Options
from ttchop.records.run import Analysis, Signature

# These only choose a toolchain or a target. What they chose is compared in their place, so neither
# `auto` against `mock` nor a second path to the same library is a cause.
_SELECTORS = ("target", "arch", "front_end", "plugin", "simulator", "system_desc")
# The parts of a toolchain that describe the chip and not the software.
_TARGET_PARTS = ("descriptor", "system_desc", "simulator")
_PLACE_VARIABLE = re.compile(r"(?:^\$?|_)(?:PATH|DIR|HOME|ROOT|CACHE|FILE|TMPDIR|PWD|USER|HOSTNAME)$")
_DIGEST = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{8,}\b")


def find_causes(old: Analysis, new: Analysis, old_version: str, new_version: str) -> list[Cause]:
    versions = list(_differences("toolchain", "part", {"ttchop": old_version}, {"ttchop": new_version}))
    if ORIGINAL in (old.toolchain.front_end, new.toolchain.front_end):
        return [*_structure(old, new), *versions, *_target(old, new)]
    causes = [*_model(old, new), *versions, *_toolchain(old, new), *_target(old, new), *_options(old, new)]
    # A run does not list all that can change a model's calls, such as which inputs function was named.
    return causes or _calls(old, new)


def _differences(
    category: Category, what: str, old: Mapping[str, str], new: Mapping[str, str], show: bool = True
) -> Iterator[Cause]:
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if before != after:
            shown = [_DIGEST.sub(r"\1", text) if text and show else None for text in (before, after)]
            state: State = "added" if before is None else "removed" if after is None else "changed"
            yield Cause(category, what, name, shown[0], shown[1], state)


def _model(old: Analysis, new: Analysis) -> Iterator[Cause]:
    before, after = old.provenance, new.provenance
    names = _renamed_files(old, new)
    files = {names.get(name, name): digest for name, digest in before.files.items()}
    changed = list(_differences("model", "file", files, after.files, show=False))
    yield from changed
    functions = {}
    for name, digest in before.functions.items():
        file, mark, function = name.partition("::")
        functions[f"{names.get(file, file)}{mark}{function}"] = digest
    edited = {cause.name for cause in changed if cause.state == "changed"}
    for cause in _differences("model", "function", functions, after.functions, show=False):
        # Which functions and packages a run met also depends on its options.
        if cause.state == "changed" or cause.name.partition("::")[0] in edited:
            yield cause
    packages = _differences("model", "package", before.packages, after.packages)
    yield from (cause for cause in packages if cause.state == "changed")
    variables = _differences("model", "variable", before.variables, after.variables, show=False)
    yield from (cause for cause in variables if not _is_place(cause, old, new))
    loaders = [analysis.model.partition("::")[2] for analysis in (old, new)]
    if loaders[0] != loaders[1]:
        yield Cause("model", "loader", "load function", loaders[0], loaders[1])


def _renamed_files(old: Analysis, new: Analysis) -> dict[str, str]:
    """Old name -> new name. A file outside the model's folder has another path on another machine."""
    before, after = old.provenance.files, new.provenance.files
    came = [name for name in after if name not in before]
    mains = [analysis.model.partition("::")[0] for analysis in (old, new)]
    names = {}
    for name in (name for name in before if name not in after):
        twins = [other for other in came if name == mains[0] and other == mains[1]]
        twins += [other for other in came if after[other] == before[name]]
        twins += [other for other in came if os.path.basename(other) == os.path.basename(name)]
        if twins:
            names[name] = twins[0]
            came.remove(twins[0])
    return names


def _is_place(cause: Cause, old: Analysis, new: Analysis) -> bool:
    """Whether it is a variable that only says where things are on each of two machines."""
    return (
        old.hostname != new.hostname and cause.state == "changed" and bool(_PLACE_VARIABLE.search(cause.name))
    )


def _toolchain(old: Analysis, new: Analysis) -> Iterator[Cause]:
    before, after = old.toolchain, new.toolchain
    if before.front_end != after.front_end:
        yield Cause("toolchain", "part", "front end", before.front_end, after.front_end)
    retargeted = bool(_target(old, new))
    for cause in _differences("toolchain", "part", before.parts, after.parts):
        if cause.name.startswith("$"):
            if not _is_place(cause, old, new) and not (retargeted and cause.state != "changed"):
                yield Cause("toolchain", "variable", cause.name[1:], state=cause.state)
        elif cause.name in _TARGET_PARTS:
            if not retargeted:
                yield Cause("target", "part", cause.name, cause.old, cause.new, cause.state)
        elif cause.state == "changed" or not retargeted:  # each target brings parts of its own
            yield _named_plugin(cause, before.plugin, after.plugin) if cause.name == "plugin" else cause


def _named_plugin(cause: Cause, old: str, new: str) -> Cause:
    """A plugin by its name, and by its digest too if it was rebuilt under one name."""
    if old == new:
        old, new = f"{old} {cause.old}", f"{new} {cause.new}"
    return Cause("toolchain", "part", "plugin", old, new)


def _target(old: Analysis, new: Analysis) -> list[Cause]:
    before, after = old.toolchain, new.toolchain
    causes = []
    if before.target != after.target:
        causes.append(Cause("target", "target", "target", before.target, after.target))
    if before.arch != after.arch and not {before.arch, after.arch} & {"unknown", "cpu"}:
        causes.append(Cause("target", "target", "chip", before.arch, after.arch))
    return causes


def _options(old: Analysis, new: Analysis) -> Iterator[Cause]:
    return _differences("options", "option", _flat(old.options), _flat(new.options))


def _flat(options: Options) -> dict[str, str]:
    flat = {f"compile_options.{key}": value for key, value in options.compile_options.items()}
    for name in Options.__struct_fields__:
        value = getattr(options, name)
        if name in _SELECTORS or name == "compile_options" or value is None or value == ():
            continue
        if name in PATH_OPTIONS:
            paths = [value] if isinstance(value, str) else value
            flat[name] = ", ".join(sorted(os.path.basename(path) for path in paths))
        else:
            flat[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat


def _calls(old: Analysis, new: Analysis) -> list[Cause]:
    roots = [next((unit for unit in side.units if ROOT in unit.occurrences), None) for side in (old, new)]
    before, after = roots
    if before is None or after is None:
        return []
    if _inputs(before.signature) != _inputs(after.signature):
        return [Cause("model", "inputs", "inputs", _inputs(before.signature), _inputs(after.signature))]
    if before.aten and after.aten and before.aten != after.aten:
        return [Cause("model", "calls", "the ATen calls")]
    return []


def _inputs(signature: Signature) -> str:
    pairs = zip(signature.input_shapes, signature.input_dtypes, strict=False)
    return ", ".join(f"{shape} {dtype}".strip() for shape, dtype in pairs) or "none"


def _structure(old: Analysis, new: Analysis) -> list[Cause]:
    """All that a folder of the original tells of the model: its tree."""
    trees = [{module.path: module.class_name for module in side.modules} for side in (old, new)]
    return [Cause("model", "tree", "the module tree")] if trees[0] != trees[1] else []
