"""Finds the causes of a diff: what differs in the model, the toolchain, the target or the options."""

import os
import re
from collections.abc import Iterator, Mapping

from ttchop.diff.record import Category, Cause, State
from ttchop.records.machines import mesh_text
from ttchop.records.module_paths import ROOT
from ttchop.records.options import OPTIONS, Options
from ttchop.records.run import Analysis, Signature
from ttchop.runs.placement import placement

# The parts of a toolchain that describe the chip and not the software.
_TARGET_PARTS = ("descriptor", "system_desc", "simulator", "machine")
_PATH_VARIABLE = re.compile(r"(?:^\$?|_)(?:PATH|DIR|HOME|ROOT|CACHE|FILE|TMPDIR|PWD|USER|HOSTNAME)$")
_DIGEST = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{8,}\b")


def find_causes(old: Analysis, new: Analysis, old_version: str, new_version: str) -> list[Cause]:
    """Returns all that differs between what two analyses were given. The versions are those of ttchop."""
    versions = list(_differences("toolchain", "part", {"ttchop": old_version}, {"ttchop": new_version}))
    if old.front_end_info.original or new.front_end_info.original:
        return [*_tree_causes(old, new), *versions, *_target_causes(old, new)]
    causes = [
        *_model_causes(old, new),
        *versions,
        *_toolchain_causes(old, new),
        *_target_causes(old, new),
        *_sharding_causes(old, new),
        *_option_causes(old, new),
    ]
    # A run does not list all that can change a model's calls, such as which inputs function was named.
    return causes or _call_causes(old, new)


def _differences(
    category: Category, what: str, old: Mapping[str, str], new: Mapping[str, str], show: bool = True
) -> Iterator[Cause]:
    """Yields a cause for each name whose value differs. Values are left out unless `show` is set."""
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if before != after:
            shown = [_DIGEST.sub(r"\1", text) if text and show else None for text in (before, after)]
            state: State = "added" if before is None else "removed" if after is None else "changed"
            yield Cause(category, what, name, old=shown[0], new=shown[1], state=state)


def _model_causes(old: Analysis, new: Analysis) -> Iterator[Cause]:
    """Yields the changes in the model's files, functions, packages, variables and load function."""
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
    yield from (cause for cause in variables if not _is_machine_path(cause, old, new))
    loaders = [analysis.model.partition("::")[2] for analysis in (old, new)]
    if loaders[0] != loaders[1]:
        yield Cause("model", "loader", "load function", loaders[0], loaders[1])


def _renamed_files(old: Analysis, new: Analysis) -> dict[str, str]:
    """Maps the old name of each renamed file to its new one.

    A file outside the model's folder has another path on another machine.
    """
    before, after = old.provenance.files, new.provenance.files
    added = [name for name in after if name not in before]
    model_files = [analysis.model.partition("::")[0] for analysis in (old, new)]
    names = {}
    for name in (name for name in before if name not in after):
        candidates = [other for other in added if name == model_files[0] and other == model_files[1]]
        candidates += [other for other in added if after[other] == before[name]]
        candidates += [other for other in added if os.path.basename(other) == os.path.basename(name)]
        if candidates:
            names[name] = candidates[0]
            added.remove(candidates[0])
    return names


def _is_machine_path(cause: Cause, old: Analysis, new: Analysis) -> bool:
    """Returns whether a changed variable only says where things are on each of two machines."""
    return (
        old.hostname != new.hostname and cause.state == "changed" and bool(_PATH_VARIABLE.search(cause.name))
    )


def _toolchain_causes(old: Analysis, new: Analysis) -> Iterator[Cause]:
    """Yields the parts of the toolchain that differ, less those that only follow from another target."""
    before, after = old.toolchain, new.toolchain
    if before.front_end != after.front_end:
        yield Cause("toolchain", "part", "front end", before.front_end, after.front_end)
    retargeted = bool(_target_causes(old, new))
    for cause in _differences("toolchain", "part", before.parts, after.parts):
        if cause.name.startswith("$"):
            if not _is_machine_path(cause, old, new) and not (retargeted and cause.state != "changed"):
                yield Cause("toolchain", "variable", cause.name[1:], state=cause.state)
        elif cause.name in _TARGET_PARTS:
            if not retargeted:
                yield Cause("target", "part", cause.name, old=cause.old, new=cause.new, state=cause.state)
        elif cause.state == "changed" or not retargeted:  # each target brings parts of its own
            yield _named_plugin(cause, before.plugin, after.plugin) if cause.name == "plugin" else cause


def _named_plugin(cause: Cause, old: str, new: str) -> Cause:
    """Returns the cause for a changed plugin by its names, with its digests if it was rebuilt under one."""
    if old == new:
        old, new = f"{old} {cause.old}", f"{new} {cause.new}"
    return Cause("toolchain", "part", "plugin", old, new)


def _target_causes(old: Analysis, new: Analysis) -> list[Cause]:
    before, after = old.toolchain, new.toolchain
    causes = []
    if before.target != after.target:
        causes.append(Cause("target", "target", "target", before.target, after.target))
    if before.arch != after.arch and not {before.arch, after.arch} & {"unknown", "cpu"}:
        causes.append(Cause("target", "target", "chip", before.arch, after.arch))
    machines = [placement(side).machine or "one chip" for side in (old, new)]
    if machines[0] != machines[1]:
        causes.append(Cause("target", "target", "machine", machines[0], machines[1]))
    return causes


def _sharding_causes(old: Analysis, new: Analysis) -> Iterator[Cause]:
    """Yields a change of the mesh, and one of where the specs came from."""
    before, after = placement(old), placement(new)
    if before.mesh != after.mesh:
        yield Cause("target", "target", "mesh", mesh_text(before.mesh), mesh_text(after.mesh))
    if before.source and after.source and before.source != after.source:
        category: Category = "model" if old.options.parallel == new.options.parallel else "options"
        yield Cause(category, "sharding", "sharded by", before.sharded_by, after.sharded_by)


def _option_causes(old: Analysis, new: Analysis) -> Iterator[Cause]:
    return _differences("options", "option", _option_texts(old.options), _option_texts(new.options))


def _option_texts(options: Options) -> dict[str, str]:
    """Returns the options that are set, as text by name. Paths lose their folders.

    Selectors are left out, as what they chose is compared in their place. So neither `auto` against `mock`
    nor a second path to the same library is a cause.
    """
    texts: dict[str, str] = {}
    for name, option in OPTIONS.items():
        value = getattr(options, name)
        if option.selector or value is None or value == ():
            continue
        if isinstance(value, dict):
            texts |= {f"{name}.{key}": item for key, item in value.items()}
        elif option.path:
            paths = [value] if isinstance(value, str) else value
            texts[name] = ", ".join(sorted(os.path.basename(path) for path in paths))
        else:
            texts[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return texts


def _call_causes(old: Analysis, new: Analysis) -> list[Cause]:
    """Returns a cause if the root module got other inputs or made other ATen calls."""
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


def _tree_causes(old: Analysis, new: Analysis) -> list[Cause]:
    """Returns a cause if the module trees differ. A folder of the original tells no more of the model."""
    trees = [{module.path: module.class_name for module in side.modules} for side in (old, new)]
    return [Cause("model", "tree", "the module tree")] if trees[0] != trees[1] else []
