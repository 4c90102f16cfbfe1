"""Pairs the modules of the old run with those of the new, through renames and moves."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import Analysis

Name = TypeVar("Name", bound=str)
T = TypeVar("T")


def pair_up(
    old: dict[Name, T], new: dict[Name, T], criteria: Iterable[Callable[[T], Hashable]]
) -> dict[Name, Name]:
    """Maps the names of old items to those of the new items that match them.

    Each criterion, the surest first, pairs in order the remaining items for which it returns equal values. An
    item for which it returns None is left for the next.
    """
    pairs: dict[Name, Name] = {}
    old, new = dict(old), dict(new)
    for criterion in criteria:
        if not old or not new:
            break
        waiting: dict[Hashable, deque[Name]] = {}
        for name, item in new.items():
            waiting.setdefault(criterion(item), deque()).append(name)
        waiting.pop(None, None)
        for name, item in list(old.items()):
            if queue := waiting.get(criterion(item)):
                pairs[name] = queue.popleft()
                del old[name], new[pairs[name]]
    return pairs


class _Traits(NamedTuple):
    """What a module is recognised by in another run."""

    path: ModulePath
    class_name: str
    keys: tuple[str, ...]  # these change with the module's code and with the export toolchain
    shapes: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
    failures: tuple[str, ...]

    @property
    def leaf(self) -> str:
        return self.path.rpartition(".")[2]


def pair_modules(old: Analysis, new: Analysis) -> dict[ModulePath, ModulePath]:
    """Maps old paths to new paths, for the modules that both analyses have.

    The same key outranks the same path, so a layer put in at the front of a Sequential moves the
    others, and does not turn each into its neighbour.
    """
    criteria: list[Callable[[_Traits], Hashable]] = [
        lambda module: (module.path, module.class_name, module.keys),
        lambda module: (module.keys, module.leaf) if module.keys else None,
        lambda module: module.keys or None,
        lambda module: (module.path, module.class_name),
        lambda module: (module.class_name, module.shapes, module.failures, module.leaf),
        lambda module: (module.class_name, module.shapes, module.failures),
        lambda module: (module.shapes, module.failures) if module.failures else None,
        lambda module: module.path,
        lambda module: (module.class_name, module.shapes),
    ]
    return {ROOT: ROOT} | pair_up(_traits(old), _traits(new), criteria)


def _traits(analysis: Analysis) -> dict[ModulePath, _Traits]:
    """Returns the traits of each module but the root, which always pairs with the other root."""
    units = {unit.id: unit for unit in analysis.units}
    failures: dict[str, list[str]] = {}
    for finding in analysis.findings:
        if finding.fails:
            for path in finding.modules:
                failures.setdefault(path, []).append(finding.id)
    traits = {}
    for module in analysis.modules:
        own = [units[name] for name in module.units if name in units]
        traits[module.path] = _Traits(
            path=module.path,
            class_name=module.class_name,
            keys=tuple(unit.key for unit in own if unit.key),
            shapes=tuple((unit.signature.input_shapes, unit.signature.output_shapes) for unit in own),
            failures=tuple(sorted(failures.get(module.path, ()))),
        )
    traits.pop(ROOT, None)
    return traits
