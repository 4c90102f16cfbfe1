"""Which module of the old run is which of the new."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from ttchop.records.module_paths import ROOT
from ttchop.records.run import Analysis

T = TypeVar("T")


def pair_up(
    old: dict[str, T], new: dict[str, T], likenesses: Iterable[Callable[[T], Hashable]]
) -> dict[str, str]:
    """Old name -> new name. Each likeness, surest first, pairs in order what is left; None pairs nothing."""
    pairs: dict[str, str] = {}
    old, new = dict(old), dict(new)
    for likeness in likenesses:
        if not old or not new:
            break
        waiting: dict[Hashable, deque[str]] = {}
        for name, item in new.items():
            waiting.setdefault(likeness(item), deque()).append(name)
        waiting.pop(None, None)
        for name, item in list(old.items()):
            if queue := waiting.get(likeness(item)):
                pairs[name] = queue.popleft()
                del old[name], new[pairs[name]]
    return pairs


class _Traits(NamedTuple):
    path: str
    class_name: str
    keys: tuple[str, ...]  # these change with the module's code and with the export toolchain
    shapes: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
    failures: tuple[str, ...]

    @property
    def leaf(self) -> str:
        return self.path.rpartition(".")[2]


def pair_modules(old: Analysis, new: Analysis) -> dict[str, str]:
    """Old path -> new path, for the modules that both have.

    The same key outranks the same path, so a layer put in at the front of a Sequential moves the
    others, and does not turn each into its neighbour.
    """
    likenesses: list[Callable[[_Traits], Hashable]] = [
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
    return {ROOT: ROOT} | pair_up(_traits(old), _traits(new), likenesses)


def _traits(analysis: Analysis) -> dict[str, _Traits]:
    units = {unit.id: unit for unit in analysis.units}
    failures: dict[str, list[str]] = {}
    for finding in analysis.findings:
        for path in finding.modules if finding.fails else ():
            failures.setdefault(path, []).append(finding.id)
    traits = {}
    for module in analysis.modules:
        own = [units[name] for name in module.units if name in units]
        traits[module.path] = _Traits(
            module.path,
            module.class_name,
            tuple(unit.key for unit in own if unit.key),
            tuple((unit.signature.input_shapes, unit.signature.output_shapes) for unit in own),
            tuple(sorted(failures.get(module.path, ()))),
        )
    traits.pop(ROOT, None)
    return traits
