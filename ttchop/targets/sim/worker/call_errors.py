"""Holds each call of a running script against exact arithmetic, and finds where a mismatch starts."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ttchop.ir.translate.graph import Call, Graph, Value
from ttchop.ir.worker.input_values import Array
from ttchop.records.verdict import CallError, Cause, Comparison, Divergence
from ttchop.targets.sim.worker import exact
from ttchop.targets.wheel.worker.runtime import made_by

# Compares results with the expected ones, within the job's tolerance.
Compare = Callable[[Sequence[Array], Sequence[Array]], Comparison]
_EQUAL = Comparison("device", True, pcc=1.0, max_error=0.0)


class _Checked(NamedTuple):
    """How one call came out."""

    call: Call
    sources: "list[_Checked]"  # the calls that made its operands
    so_far: Comparison  # against exact arithmetic from the program's inputs
    alone: Comparison  # against exact arithmetic from the call's own operands, if `so_far` failed
    differs: bool  # from exact arithmetic, by any amount
    whole_numbers: bool  # it differs, and exact arithmetic gives no others


class CallErrors:
    """Follows one run. It keeps each live tensor twice: as the device made it, and as it should be."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], compare: Compare) -> None:
        self._graph = graph
        self._compare = compare
        given = zip(graph.arguments, inputs, strict=True)
        self._exact = {value: exact.as_stored(array, value.type) for value, array in given}
        self._actual = dict(self._exact)
        self._made_by: dict[Value, _Checked] = {}
        self._checked: list[_Checked] = []
        self._prepared: set[Value] = set()  # weights in a form that only the device knows
        self._has_gaps = False  # some call has no formula
        used = (call for call in graph.calls if call.op != "deallocate")
        self._last_use = {value: call for call in used for value in call.operands}

    def add(self, call: Call, arrays: list[Array]) -> None:
        """Takes the tensors that the next call made."""
        if call.op in exact.PREPARE or (call.op in exact.STORE and call.operands[0] in self._prepared):
            [operand], [result] = call.operands, call.results
            self._prepared.add(result)
            self._exact[result], self._actual[result] = self._exact[operand], self._actual[operand]
            if operand in self._made_by:
                self._made_by[result] = self._made_by[operand]
        else:
            self._check(call, arrays)
        for value in set(call.operands).difference(self._graph.results):
            if self._last_use[value] is call:
                del self._exact[value], self._actual[value]

    @property
    def along_the_graph(self) -> list[CallError]:
        """The error so far at each call that computes floats from the model's inputs, on its worst chip."""
        errors = (
            CallError(one.call.line, one.so_far.pcc, one.so_far.max_error, one.so_far.passed)
            for one in self._checked
            if not one.call.on_weights and (one.so_far.max_error is not None or not one.so_far.passed)
        )
        return [
            max(chips, key=lambda one: (not one.passed, one.max_error or 0))
            for _, chips in itertools.groupby(errors, lambda one: one.line)
        ]

    @property
    def wrong_call(self) -> Divergence | None:
        """The first call that is wrong on its own operands, whether or not the results show it."""
        return next((_at(one, "one call") for one in self._checked if not one.alone.passed), None)

    @property
    def exact_results(self) -> list[Array]:
        return [self._exact[value] for value in self._graph.results]

    def divergence(self, position: int, exact_is_wrong: bool) -> Divergence | None:
        """Returns where the mismatch in one result starts, if that is known.

        `exact_is_wrong` says that exact arithmetic misses the expected result too.
        """
        last = self._made_by.get(self._graph.results[position])
        if last is None:
            return None
        if last.so_far.passed:
            if self._has_gaps:
                return None
            return Divergence("lowering") if exact_is_wrong else _at(last, "adds up")
        first = _back_from(last, lambda source: not source.so_far.passed)
        if not first.alone.passed:
            return _at(first, "one call")
        if first.whole_numbers:  # an index, say, which is lost to rounding well within any tolerance
            rounds = _back_from(first, lambda source: source.differs and source.whole_numbers)
            if not any(source.differs for source in rounds.sources):
                return _at(rounds, "rounded integers")
        return None if self._has_gaps else _at(first, "adds up")

    def _check(self, call: Call, arrays: list[Array]) -> None:
        def exactly(operands: dict[Value, Array]) -> list[Array]:
            found = exact.evaluate(call, [operands[value] for value in call.operands], arrays)
            self._has_gaps |= found is None
            return found or arrays

        sources = [self._made_by[value] for value in call.operands if value in self._made_by]
        wanted = exactly(self._exact)
        # Most of a model's bytes are weights that are only moved, and comparing takes longer than that.
        differs = not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(wanted, arrays, strict=True))
        so_far = alone = self._compare(wanted, arrays) if differs else _EQUAL
        if not so_far.passed and any(source.differs for source in sources):
            alone = self._compare(exactly(self._actual), arrays)
        whole_numbers = differs and all(np.array_equal(one, np.round(one)) for one in wanted)
        self._checked.append(_Checked(call, sources, so_far, alone, differs, whole_numbers))
        for value, want, got in zip(made_by(call), wanted, arrays, strict=True):
            self._made_by[value], self._exact[value] = self._checked[-1], want
            self._actual[value] = got if differs else want


def _back_from(last: _Checked, follows: Callable[[_Checked], bool]) -> _Checked:
    """Goes back from a call through the operands that `follows` picks, as far as there are any."""
    while source := next(filter(follows, last.sources), None):
        last = source
    return last


def _at(checked: _Checked, cause: Cause) -> Divergence:
    return Divergence(cause, f"ttnn.{checked.call.op}", checked.call.line, checked.call.source_line)
