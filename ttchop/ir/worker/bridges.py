"""Writes into a sharded program what Tenstorrent's patch to Shardy would work out. libtt lacks that patch.

Plain Shardy propagates by a rule that is written on an op, but then moves no data to obey it. So the
shardings are propagated here first. Each op that has a rule then gets two shardings for each tensor:
the one that reaches it, and the one that the op needs. The compiler makes collectives of any difference.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from jaxlib.mlir import ir, passmanager

from ttchop.ir.shardings import sharding_text, spec_in
from ttchop.ir.text import UnreadableError, without_markers
from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import attributes_of
from ttchop.ir.worker.sharding_rules import AMENDED, KNOWN, RULES, Call, words_of
from ttchop.records.sharding import Spec

_COMPOSITE = re.compile(r'stablehlo\.composite "([^"]*)" ([^{]*) \{.*decomposition = (@\w+).*\} : \(')
_CALLS = {"stablehlo.composite": "name", "stablehlo.custom_call": "call_target_name"}
_DEFINITION = re.compile(r" *(?P<name>%\w+)(?P<count>:\d+)? = (?P<rest>.*)")
_VALUE = re.compile(r"%\w+(?:#\d+)?")
_SHARDING = re.compile(r"<@mesh, \[[^\]]*\]")
_LINE = re.compile(r'"-":(\d+)')
# As near to tt-mlir's steps as jaxlib's passes go.
_PROPAGATION = (
    "sdy-constant-or-scalar-splitter",
    "sdy-apply-sharding-constraints",
    "sdy-user-priority-propagate{conservative-propagation=true}",
)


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


def bridged(text: str) -> str:
    """Returns a sharded program with its bridges. No line moves."""
    return bridge(text)[0]


def bridge(text: str) -> tuple[str, list[Unbridged]]:
    """Returns a sharded program with its bridges, and the ops that are left without one."""
    try:
        module = mlir.parse(_COMPOSITE.sub(_call_unless_it_has_a_rule, without_markers(text)))
    except UnreadableError:  # the compiler will say why
        return text, []
    for op, _ in _ops_in_doubt(_main_after(["inline"], module)):
        _write_rule(op)
    editor, left = _Editor(text.split("\n")), []
    for op, in_main in _ops_in_doubt(_main_after(_PROPAGATION, module)):
        name, words, line = _name(op), _words(op), int(_LINE.findall(str(op.location))[-1])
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


def _call_unless_it_has_a_rule(composite: re.Match[str]) -> str:
    return composite[0] if composite[1] in RULES else f"func.call {composite[3]}({composite[2]}) : ("


def _main_after(passes: Sequence[str], module: Any) -> Any:
    """Runs passes on a module, and returns its first function."""
    for name in passes:
        try:
            manager = passmanager.PassManager.parse(f"builtin.module({name})", mlir.context())
        except ValueError:  # in this release of jaxlib it works on functions
            manager = passmanager.PassManager.parse(f"builtin.module(func.func({name}))", mlir.context())
        manager.run(module.operation)
    return next(op for op in module.body.operations if op.operation.name == "func.func")


def _name(op: Any) -> str:
    attribute = _CALLS.get(op.operation.name)
    return str(ir.StringAttr(op.attributes[attribute]).value if attribute else op.operation.name)


def _ops_in_doubt(outer: Any, in_main: bool = True) -> Iterator[tuple[Any, bool]]:
    """Yields the ops that plain Shardy may get wrong, and whether each stands in `main` itself."""
    for op in (op for region in outer.regions for block in region.blocks for op in block.operations):
        if op.operation.name in _CALLS or op.operation.name in RULES:
            yield op, in_main and bool(mlir.line_of(str(op.location)))
        yield from _ops_in_doubt(op, False)


def _results(op: Any) -> list[Any]:
    """Returns an op's results, or for a tuple the elements that are taken out of it, in order."""
    if not _gives_tuple(op):
        return list(op.results)
    parts = {ir.IntegerAttr(use.owner.attributes["index"]).value: use.owner for use in op.results[0].uses}
    return [parts[index].results[0] for index in sorted(parts)]


def _gives_tuple(op: Any) -> bool:
    return any(str(result.type).startswith("tuple") for result in op.results)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape) if str(value.type).startswith("tensor") else ()


def _words(op: Any) -> list[str] | None:
    attributes = ", ".join(f"{key} = {value}" for key, value in attributes_of(op).items())
    return words_of(
        _name(op), Call(list(map(_shape, op.operands)), list(map(_shape, _results(op))), attributes)
    )


def _write_rule(op: Any) -> None:
    """Writes an op's rule on it, for the propagation."""
    words = _words(op)
    if words is None or _name(op) in AMENDED or _gives_tuple(op):
        return
    sizes: dict[object, int] = {}
    factors = []
    for number, (word, shape) in enumerate(zip(words, map(_shape, [*op.operands, *op.results]), strict=True)):
        keys = [(number, place) if sign in ".?" else sign for place, sign in enumerate(word)]
        for key, size in zip(keys, shape, strict=True):
            sizes.setdefault(key, size)
        factors.append(f"[{', '.join(_factor(list(sizes).index(key)) for key in keys)}]")
    operands, results = ", ".join(factors[: len(op.operands)]), ", ".join(factors[len(op.operands) :])
    declared = ", ".join(f"{_factor(number)}={size}" for number, size in enumerate(sizes.values()))
    rule = f"#sdy.op_sharding_rule<({operands})->({results}) {f'{{{declared}}}' * bool(sizes)}>"
    op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(rule, mlir.context())


def _factor(number: int) -> str:
    """Returns Shardy's name for a factor: i to z, and then z_1 and so on."""
    return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"


def _tensors(op: Any, line: int, words: list[str] | None) -> list[_Tensor]:
    """Returns the operands and then the results of an op, with the shardings that reach them."""
    found = []
    for number, value in enumerate([*op.operands, *_results(op)]):
        place, result = line, number - len(op.operands) if number >= len(op.operands) else None
        if result is not None and _gives_tuple(op):
            place, result = mlir.line_of(str(value.owner.location)), 0
        spec = _spec_of(value) or ((),) * len(_shape(value))
        found.append(_Tensor(words[number] if words else "", str(value.type), spec, place, result))
    return found


def _spec_of(value: Any) -> Spec:
    if isinstance(value.owner, ir.Block):
        number, outer = ir.BlockArgument(value).arg_number, value.owner.owner
        if "arg_attrs" in outer.attributes:
            return spec_in(str(ir.ArrayAttr(outer.attributes["arg_attrs"])[number]))
        return _spec_of(outer.operands[number]) if outer.operation.name == "stablehlo.while" else ()
    attributes = value.owner.attributes
    for name in ("sdy.sharding", "sharding"):  # of an op, and of a constraint
        if name in attributes:
            return spec_in(_SHARDING.findall(str(attributes[name]))[ir.OpResult(value).result_number])
    return ()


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
