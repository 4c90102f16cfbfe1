"""Divides a model's memory account into weights, the KV cache and activations, by module.

1. The export says which tensors are the cache, and which module holds each weight.
2. A tensor that no module holds belongs to the one whose op makes it, or else first uses it. Inputs, and
   constants that come from no weight, belong to the module whose graphs these are.
3. A tensor that several graphs have counts once, at its largest.
4. A module's activations are the most that its own tensors take at once, in any one graph.
5. A module's figures include those of the modules within it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ttchop.engine.results.visit import Visit
from ttchop.ir.memory import Account, Buffer, account_of
from ttchop.records.export import SplitGraph
from ttchop.records.memory import Held, MemoryUse
from ttchop.records.module_paths import ModulePath, absolute_path, is_within
from ttchop.records.run import Analysis, ModuleGraph
from ttchop.runs.memory import model_memory
from ttchop.runs.ttnn_origins import ttnn_origins
from ttchop_cache import Store


class _Staying(NamedTuple):
    """A tensor that stays in DRAM after its graph."""

    module: ModulePath
    use: MemoryUse


def memory_use(analysis: Analysis, visits: list[Visit], store: Store) -> dict[ModulePath, MemoryUse]:
    """Returns what each module takes of the account that stands for the model, or {} if that is not known."""
    found = model_memory(analysis)
    if found is None:
        return {}
    unit = next(unit for unit in analysis.units if any(graph is found.graph for graph in unit.graphs))
    tests = [graph.test for graph in unit.graphs]
    visit = next(
        one
        for one in visits
        if one.call.path == found.module and [graph.verdict and graph.key for graph in one.graphs] == tests
    )
    division = _Division(found.module)
    for graph, tested in zip(unit.graphs, visit.graphs, strict=True):
        if tested.graph.tensors is None:  # ready-made IR
            return {}
        if tested.verdict and tested.verdict.memory:
            ttnn = tested.verdict.ttnn and store.get_blob(tested.verdict.ttnn)
            if not ttnn:
                return {}
            division.add(tested.graph, graph, ttnn.decode(errors="replace"), fullest=graph is found.graph)
    uses = division.by_module()
    return {module.path: uses[module.path] for module in analysis.modules if module.path in uses}


class _Division:
    """Applies the rules above to the graphs of the module `top`."""

    def __init__(self, top: ModulePath) -> None:
        self._top = top
        self._staying: dict[object, _Staying] = {}  # by the export's number, or else by its buffer
        self._activations: Counter[ModulePath] = Counter({top: 0})
        self._with_parents = cache(lambda path: list(self._upwards(path)))

    def add(self, split: SplitGraph, graph: ModuleGraph, ttnn: str, fullest: bool) -> None:
        """Adds a graph. What is its own alone and stays, such as a constant, counts if it is the fullest."""
        account, origins = account_of(ttnn), ttnn_origins(graph, ttnn)
        inputs = set(account.arguments)

        def user(buffer: Buffer) -> ModulePath:
            return origins[buffer.line].module if buffer.line in origins else self._top

        constants = account.memory.constants_bytes  # those that have no module yet
        staying: set[Buffer] = set()
        for number, holder, buffer, held, is_cache in _arguments_and_results(split, account):
            is_weight = buffer.made_by == "weight"
            if buffer in staying or not (is_weight or is_cache):
                continue
            staying.add(buffer)
            values = held.weights_bytes if is_weight else min(buffer.size, buffer.tensor.data_bytes)
            rest = max(0, held.dram_bytes - values)
            constants -= rest if is_weight else buffer.size * buffer.once
            use = MemoryUse(0, values, 0, rest) if is_cache else MemoryUse(values, 0, 0, rest)
            if number is not None or fullest:
                module = user(buffer) if holder is None else absolute_path(holder, self._top)
                self._keep(buffer if number is None else number, _Staying(module, use))
        if fullest:
            self._keep(None, _Staying(self._top, MemoryUse(constants_bytes=max(0, constants))))
        in_use: Counter[ModulePath] = Counter()
        for buffer, change in account.changes:
            if not (buffer.once or buffer in staying):
                for path in self._with_parents(self._top if buffer in inputs else user(buffer)):
                    in_use[path] += change
                    self._activations[path] = max(self._activations[path], in_use[path])

    def by_module(self) -> dict[ModulePath, MemoryUse]:
        uses = defaultdict(MemoryUse)
        for path, size in self._activations.items():
            uses[path] = MemoryUse(activations_bytes=size)
        for module, use in self._staying.values():
            for path in self._with_parents(module):
                uses[path] += use
        return {path: use for path, use in uses.items() if use.total or path == self._top}

    def _keep(self, name: object, new: _Staying) -> None:
        if name not in self._staying or new.use.total > self._staying[name].use.total:
            self._staying[name] = new

    def _upwards(self, path: str) -> Iterator[ModulePath]:
        """Yields a module and those above it, as far as the top. One outside the top counts for it alone."""
        while path and path != self._top and is_within(path, self._top):
            yield ModulePath(path)
            path = path.rpartition(".")[0]
        yield self._top


def _arguments_and_results(
    split: SplitGraph, account: Account
) -> Iterator[tuple[int | None, str | None, Buffer, Held, bool]]:
    """Yields each argument and each result that is new in the cache.

    Each has its number, its holder, its buffer, what stays for it, and whether it is in the cache.
    """
    memory, numbers = account.memory, split.tensors or ()
    holders = split.holders or [None] * len(numbers)
    for number, holder, buffer, held in zip(
        numbers, holders, account.arguments, memory.arguments, strict=True
    ):
        if buffer:
            yield number, holder, buffer, held, number in split.cache
    for place, number in split.cache_results:
        if (buffer := account.results[place]) and buffer not in account.arguments:
            yield number, None, buffer, memory.results[place], True
