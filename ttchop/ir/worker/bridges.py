"""Writes into a sharded program what Tenstorrent's patch to Shardy would work out. libtt lacks that patch.

Plain Shardy propagates by a rule that is written on an op, but then moves no data to obey it. So the
shardings are propagated here first. Each op that has a rule then gets two shardings for each tensor:
the one that reaches it, and the one that the op needs. The compiler makes collectives of any difference.
"""

import re
from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

from ttchop.ir.shardings import sharding_text
from ttchop.ir.text import UnreadableError
from ttchop.ir.worker import mlir
from ttchop.ir.worker.propagation import (
    gives_tuple,
    main_of,
    name_of,
    ops_in_doubt,
    propagated,
    results_of,
    rule_of,
    shape_of,
    spec_of,
)
from ttchop.ir.worker.sharding_rules import AMENDED, KNOWN
from ttchop.records.sharding import Spec

_DEFINITION = re.compile(r" *(?P<name>%\w+)(?P<count>:\d+)? = (?P<rest>.*)")
_VALUE = re.compile(r"%\w+(?:#\d+)?")
_LINE = re.compile(r'"-":(\d+)')


class Unbridged(NamedTuple):
    """An op that has no rule here, or stands where none can be applied."""

    name: str
    line: int
    split: bool  # one of its tensors may be split, so that the chips may compute something else


class _Tensor(NamedTuple):
    """An operand or a result of an op that has a rule."""

    word: str
    type: str
    spec: Spec  # the one that reaches it, with an entry for each dimension
    line: int  # on which its name stands
    result: int | None  # its place among the results on that line; None for an operand


def bridge(text: str) -> tuple[str, list[Unbridged]]:
    """Returns a sharded program with its bridges, and the ops that are left without one."""
    try:
        module = propagated(text)
    except UnreadableError:  # the compiler will say why
        return text, []
    editor, left = _Editor(text.split("\n")), []
    for op, in_main in ops_in_doubt(main_of(module)):
        name, words, line = name_of(op), rule_of(op), int(_LINE.findall(str(op.location))[-1])
        tensors = _tensors(op, line, words)
        split = any(any(tensor.spec) for tensor in tensors)
        if words is None:
            left.append(Unbridged(name, line, split))
        elif name in KNOWN or (name in AMENDED and tensors[0].spec == _needed(tensors)[0][0]):
            continue
        elif in_main:
            editor.pin(tensors)
        else:
            left.append(Unbridged(name, line, split))
    return editor.text(), left


def _tensors(op: Any, line: int, words: list[str] | None) -> list[_Tensor]:
    """Returns the operands and then the results of an op, with the shardings that reach them."""
    found: list[_Tensor] = []
    for number, value in enumerate([*op.operands, *results_of(op)]):
        place, result = line, number - len(op.operands) if number >= len(op.operands) else None
        if result is not None and gives_tuple(op):
            place, result = mlir.line_of(str(value.owner.location)), 0
        word, spec = words[number] if words else "", spec_of(value) or ((),) * len(shape_of(value))
        # tt-xla reshapes a vector around its marker, so a norm's whole weight takes on the input's sharding.
        # The compiler's distributed norm relies on that.
        if found and spec == ((),) and word.isupper() and word in found[0].word:
            spec = (found[0].spec[found[0].word.index(word)],)
        found.append(_Tensor(word, str(value.type), spec, place, result))
    return found


def _needed(tensors: list[_Tensor]) -> tuple[list[Spec], tuple[int, ...]]:
    """Returns the spec that an op needs each tensor to have, and the axes along which it leaves a sum.

    Where the tensors disagree, the one that comes first prevails.
    """
    shared: dict[str, tuple[int, ...]] = {}
    for tensor in tensors:
        for sign, axes in zip(tensor.word, tensor.spec, strict=True):
            taken = {axis for some in shared.values() for axis in some}
            if axes and (sign.islower() or sign == "+") and not taken.intersection(axes):
                shared.setdefault(sign, axes)

    def spec(tensor: _Tensor) -> Spec:
        taken = {axis for sign in f"{tensor.word}+" for axis in shared.get(sign, ())}
        return tuple(
            axes if sign == "?" and not taken.intersection(axes) else shared.get(sign, ())
            for sign, axes in zip(tensor.word, tensor.spec, strict=True)
        )

    return list(map(spec, tensors)), shared.get("+", ())


class _Editor:
    """Adds ops to the lines of `main`, before and after the ones that stand there."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._before: dict[int, str] = defaultdict(str)
        self._after: dict[int, str] = defaultdict(str)
        self._operands: dict[int, dict[int, str]] = defaultdict(dict)  # new names, by line and place
        self._results: dict[str, str] = {}  # new names, by the old ones

    def pin(self, tensors: list[_Tensor]) -> None:
        """Gives each of an op's tensors one sharding within the op, and another outside it."""
        needed, summed = _needed(tensors)
        for number, (tensor, inside) in enumerate(zip(tensors, needed, strict=True)):
            if not tensor.word.strip("?"):
                continue
            defined = _DEFINITION.match(self._lines[tensor.line - 1])
            assert defined
            new = f"%bridge{tensor.line}_{number}"
            if tensor.result is None:
                old = _VALUE.findall(defined["rest"])[number]
                self._operands[tensor.line][number] = new
                old = self._results.get(old, old)
                self._before[tensor.line] += _moved(old, new, tensor.type, tensor.spec, inside)
            else:
                old = f"{defined['name']}#{tensor.result}" if defined["count"] else defined["name"]
                self._results[old] = new
                ops = _moved(old, new, tensor.type, inside, tensor.spec, summed)
                self._after[self._last_line(tensor.line)] += ops

    def text(self) -> str:
        functions = [number for number, line in enumerate(self._lines) if "func.func" in line]
        end = [*functions, len(self._lines)][1]  # of main, as other functions use the same names
        edited = [self._edited(number, line) for number, line in enumerate(self._lines[:end], 1)]
        return "\n".join(edited + self._lines[end:])

    def _last_line(self, line: int) -> int:
        """Returns the line on which the op that starts on this one ends, after its regions."""
        text = self._lines[line - 1]
        if not text.endswith("({"):
            return line
        end = text.removesuffix(text.lstrip()) + "})"
        return next(last for last in count(line) if self._lines[last - 1].startswith(end))

    def _edited(self, number: int, line: str) -> str:
        defined, operands, places = _DEFINITION.match(line), self._operands.get(number, {}), count()
        start = defined.start("rest") if defined else 0
        rest = _VALUE.sub(
            lambda value: operands.get(next(places)) or self._results.get(value[0], value[0]), line[start:]
        )
        return self._before.get(number, "") + line[:start] + rest + self._after.get(number, "")


def _moved(old: str, new: str, kind: str, start: Spec, end: Spec, summed: tuple[int, ...] = ()) -> str:
    """Returns the ops that take a value from one sharding to another, after a sum along some axes.

    A reshard lets no sharding through, so neither side can change the other's.
    """
    ops, value = f" {new}_a = sdy.sharding_constraint {old} {sharding_text(start)} : {kind}", f"{new}_a"
    if summed:
        axes = sharding_text((summed,)).partition("[")[2].partition("]")[0]
        ops += f" {new}_b = sdy.all_reduce {axes} {value} out_sharding={sharding_text(start)} : {kind}"
        value = f"{new}_b"
    return f"{ops} {new} = sdy.reshard {value} {sharding_text(end)} : {kind}"
