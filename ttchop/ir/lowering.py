"""Finds the op that a StableHLO op became in the TTIR or TTNN, also where the compiler fused it.

Locations say which lowered ops were made from an op, but not which of them does its work. A fused op keeps
the location of just one of its parts, so where the others went is a guess from the flow of values.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from ttchop.ir.locations import lowered_lines
from ttchop.ir.op_graph import OpGraph, parse_graph

# Ops without their dialect, by how little they say of the work that is done.
_BOOKKEEPING = {"deallocate", "get_device", "empty", "load_cached"}
_PLACING = {"to_layout", "to_device", "from_device", "to_memory_config", "to_dtype"}
_CONSTANTS = {"constant", "full", "zeros", "ones"}
_CONVERTING = {"reshape", "permute", "transpose", "typecast", "convert", "pad", "repeat", "broadcast"}
_SHAPING = _CONVERTING | {"broadcast_in_dim", "slice", "slice_static", "concat", "concatenate"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "clamp_scalar"}  # often adjusts another op
_NAME = re.compile(r'\s*(?:%[\w%:, ]+ = )?"?([\w.]+)')
_VALUE = re.compile(r"%[\w.$-]+")
_MOST_STEPS = 64  # of a search among the ops that left nothing; no fusion has as many parts

Fate = Literal["lowered", "grown", "merged", "fused", "folded"]


class Landing(NamedTuple):
    """Where a StableHLO op is in the lowered text.

    Its `fate` is one of:
    - lowered: the lines were made from it.
    - grown: so they were, but they do work that it does not do alone, as at the host of a fusion.
    - merged: they were made from an equal op on the same operands.
    - fused: they were made from another op, which most likely took over its work.
    - folded: it left no op and had no work to hand on, as a reshape may. They are a neighbour's, if any.
    """

    fate: Fate
    lines: tuple[int, ...] = ()  # that of the op which does the work comes first
    ops: tuple[str, ...] = ()  # on each of the lines


class Lowering:
    """A StableHLO program with its TTIR or TTNN.

    Two things improve the guesses, both by an op's line: `origins` says which ops came from the same call,
    and `alone` gives the `Landing.ops` that an op has in a program of its own.
    """

    def __init__(
        self,
        stablehlo: str,
        lowered: str,
        origins: Mapping[int, object] | None = None,
        alone: Callable[[int], tuple[str, ...]] = lambda _: (),
    ) -> None:
        self._source, self._text, self._lines = stablehlo.split("\n"), lowered, lowered.split("\n")
        self._origins, self._alone = origins or {}, alone
        self._made = lowered_lines(lowered)
        graph = parse_graph(stablehlo)
        self._nodes = {node.line: node for node in graph.nodes if node.op not in ("input", "return")}
        self._operands = _operand_lines(graph)
        self._users: dict[int, list[int]] = {}
        for user, operands in self._operands.items():
            for operand in operands:
                self._users.setdefault(operand, []).append(user)
        self._owned: dict[int, Landing | None] = {}

    def landing(self, line: int) -> Landing | None:
        """Returns where the op on a line went, or None if it holds no op or the text has no locations."""
        if line not in self._nodes or not self._made:
            return None
        if own := self._own(line):
            return own
        for twin in self._twins[line]:
            if own := self._own(twin):
                return own._replace(fate="merged")
        if fused := self._fused.get(line):
            return fused
        neighbour = self._neighbour(line) or Landing("folded")
        # A fusion that is taken apart again gives a slice or a reshape back, under the host's location.
        if (name := self._alone(line)[:1]) and name[0] in neighbour.ops[1:]:
            return self._landing("fused", neighbour.lines[neighbour.ops.index(name[0])], neighbour.lines)
        return neighbour._replace(fate="folded")

    def made_from(self, line: int) -> list[int]:
        """Returns the lines of all the ops that were made from the op on a line, or from its regions."""
        last = self._nodes[line].last_line if line in self._nodes else line
        return sorted({made for source in range(line, last + 1) for made in self._made.get(source, ())})

    def input_conversions(self, lines: Collection[int]) -> set[int]:
        """Returns the lines of the casts and changes of layout that prepare the operands of lowered ops.

        The compiler locates these at an argument, or at the first of the ops that share them.
        """
        owned = filter(None, map(self._own, self._nodes))
        results = {line for own in owned for line in own.lines if line >= own.lines[0]}
        found, todo = set(), list(lines)
        while todo:
            for line in self._lowered_operands.get(todo.pop(), ()):
                if _bare(self._name(line)) in _PLACING | _CONVERTING and not (
                    line in results or line in found
                ):
                    found.add(line)
                    todo.append(line)
        return found

    def _name(self, made: int) -> str:
        found = _NAME.match(self._lines[made - 1])
        return found[1] if found else ""

    def _landing(self, fate: Fate, first: int, lines: Iterable[int]) -> Landing:
        ordered = (first, *sorted(line for line in lines if line != first))
        return Landing(fate, ordered, tuple(map(self._name, ordered)))

    def _own(self, line: int) -> Landing | None:
        """Returns the landing of an op that the ops made from it lead to."""
        if line not in self._owned:
            self._owned[line] = self._find_own(line) if line in self._nodes else None
        return self._owned[line]

    def _find_own(self, line: int) -> Landing | None:
        names = {made: self._name(made) for made in self.made_from(line)}
        names = {made: name for made, name in names.items() if _bare(name) not in _BOOKKEEPING}
        if not names:
            return None
        source, alone = _bare(self._nodes[line].op), self._alone(line)

        def rank(made: int) -> tuple[int, ...]:
            name = _bare(names[made])
            alike = names[made] == alone[0] if alone else name.startswith(source) or source.startswith(name)
            # Of equals the last wins, as the functions that prepare weights come before main.
            return _computes(name), alike, name not in _ARITHMETIC, name in _SHAPING, made

        best = max(names, key=rank)
        if not (alone and _computes(alone[0])):
            return self._landing("lowered", best, names)
        if _computes(names[best]):
            grown = any(_computes(name) and name not in alone for name in names.values())
            return self._landing("grown" if grown else "lowered", best, names)
        # Products with one input are joined into a wide one, and each keeps only its slice of the result.
        slices = (made for made, name in names.items() if _bare(name).startswith("slice"))
        joined = (one for made in slices for one in self._lowered_operands.get(made, ()))
        return next(
            (self._landing("fused", one, names) for one in joined if _computes(self._name(one))), None
        )

    def _has_work(self, line: int) -> bool:
        """Returns whether an op computes something that the compiler cannot work out by itself."""
        return _computes(self._nodes[line].op) and line in self._variable

    @cached_property
    def _fused(self) -> dict[int, Landing]:
        """The landings of the ops that have work and left nothing."""
        guests: dict[int, list[int]] = {}
        for line in self._nodes:
            if not self._own(line) and self._has_work(line) and (host := self._host(line)):
                guests.setdefault(host, []).append(line)
        return {
            line: landing
            for host, lines in guests.items()
            if (own := self._own(host))
            for line, landing in self._shared_out(own, lines)
        }

    def _shared_out(self, host: Landing, guests: list[int]) -> Iterator[tuple[int, Landing]]:
        """Yields each guest's landing among its host's ops, of which a fusion that was undone has many.

        From the last on, each takes an op of the kind that it becomes alone, a free one if there is one.
        The rest share one.
        """
        free = [made for made in host.lines[1:] if _computes(self._name(made))]
        rest = []
        for line in reversed(guests):
            alike = [made for made in host.lines if self._name(made) in self._alone(line)[:1]]
            if alike:
                taken = next((made for made in reversed(alike) if made in free), alike[-1])
                free = [made for made in free if made != taken]
                yield line, self._landing("fused", taken, host.lines)
            else:
                rest.append(line)
        free = [made for made in free if _bare(self._name(made)) not in _ARITHMETIC]
        shared = self._landing("fused", free[-1] if free else host.lines[0], host.lines)
        yield from ((line, shared) for line in rest)

    def _host(self, line: int) -> int | None:
        """Returns the line of the op into which one that left nothing was most likely fused.

        An op of the same call goes first, and then one that has grown. Failing that it is the producer,
        as a convolution takes in the activation that follows it.
        """
        after = self._nearest(line, lambda at: self._users.get(at, []))
        # An op can take in the one that uses it only if nothing else needs its result.
        before = self._nearest(
            line, lambda at: [one for one in self._operands.get(at, ()) if len(self._users[one]) == 1]
        )
        near = [one for one in (after, before) if one]
        origin = self._origins.get(line)
        near = [one for one in near if origin and self._origins.get(one) == origin] or near
        grown = [one for one in near if (own := self._own(one)) and own.fate != "lowered"]
        return next(iter(grown or near[::-1]), None)

    def _nearest(self, line: int, onward: Callable[[int], list[int]]) -> int | None:
        """Returns the line of the nearest op in one direction that still computes something."""
        todo, seen = deque([line]), {line}
        while todo and len(seen) < _MOST_STEPS:
            at = todo.popleft()
            if (own := self._own(at)) and _computes(own.ops[0]):
                return at
            others = [other for other in onward(at) if other in self._nodes and other not in seen]
            seen.update(others)
            todo += others
        return None

    def _neighbour(self, line: int) -> Landing | None:
        """Returns the landing of the first op that takes an op's result, or else of one that feeds it."""
        for onward in (self._users, self._operands):
            at = line
            for _ in range(_MOST_STEPS):
                at = next((other for other in onward.get(at, ()) if other in self._nodes), 0)
                if not at:
                    break
                if found := self._own(at) or self._fused.get(at):
                    return found
        return None

    @cached_property
    def _lowered_operands(self) -> dict[int, list[int]]:
        return _operand_lines(parse_graph(self._text))

    @cached_property
    def _variable(self) -> set[int]:
        """The lines of the ops that depend on an argument."""
        found: set[int] = set()
        for line in self._nodes:
            if any(one in found or one not in self._nodes for one in self._operands.get(line, ())):
                found.add(line)
        return found

    @cached_property
    def _twins(self) -> dict[int, list[int]]:
        """For each op's line, the lines of all the ops that compute the same from the same values."""
        groups: dict[tuple[str, str], list[int]] = {}
        names: dict[str, dict[str, str]] = {}  # by function: each result's name in the first of its twins
        twins = {}
        for line, node in self._nodes.items():
            first_names = names.setdefault(node.function, {})
            text = "\n".join(self._source[line - 1 : node.last_line]).partition(" = ")[2]
            twins[line] = groups.setdefault((node.function, _renamed(text, first_names)), [])
            twins[line].append(line)
            first_names.update(zip(node.results, self._nodes[twins[line][0]].results, strict=False))
        return twins


def _renamed(text: str, names: dict[str, str]) -> str:
    return _VALUE.sub(lambda value: names.get(value[0], value[0]), text)


def _operand_lines(graph: OpGraph) -> dict[int, list[int]]:
    """Returns, for each op's line, the lines on which its operands are defined, each once."""
    lines = {node.id: node.line for node in graph.nodes}
    operands: dict[int, list[int]] = {}
    for target, source in dict.fromkeys((lines[edge.target], lines[edge.source]) for edge in graph.edges):
        operands.setdefault(target, []).append(source)
    return operands


def _bare(op: str) -> str:
    return op.rpartition(".")[2]


def _computes(op: str) -> bool:
    """Returns whether an op does more than make, move or rearrange values."""
    return not any(_bare(op) in names for names in (_SHAPING, _PLACING, _CONSTANTS, _BOOKKEEPING))
