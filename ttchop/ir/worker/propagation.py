"""Works out the sharding that reaches each value of a program, with Shardy and Tenstorrent's rules."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir, passmanager

from ttchop.ir.shardings import spec_in
from ttchop.ir.text import without_markers
from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import attributes_of
from ttchop.ir.worker.sharding_rules import AMENDED, RULES, Call, words_of
from ttchop.records.sharding import Spec

_COMPOSITE = re.compile(r'stablehlo\.composite "([^"]*)" ([^{]*) \{.*decomposition = (@\w+).*\} : \(')
_CALLS = {"stablehlo.composite": "name", "stablehlo.custom_call": "call_target_name"}
_SHARDING = re.compile(r"<@mesh, \[[^\]]*\]")
# As near to tt-mlir's steps as jaxlib's passes go.
_BEFORE = ("sdy-constant-or-scalar-splitter", "sdy-apply-sharding-constraints")
_PROPAGATE = "sdy-user-priority-propagate{{conservative-propagation={}}}"


def propagated(text: str, conservative: bool = True) -> Any:
    """Returns a program's module with a sharding on each op. Raises UnreadableError.

    The compiler is conservative: it splits no dimension over a part of an axis.
    """
    module = mlir.parse(_COMPOSITE.sub(_call_unless_it_has_a_rule, without_markers(text)))
    _run(["inline"], module)
    for op, _ in ops_in_doubt(main_of(module)):
        _write_rule(op)
    _run([*_BEFORE, _PROPAGATE.format(str(conservative).lower())], module)
    return module


def main_of(module: Any) -> Any:
    """Returns a module's first function, which is valid only for as long as the module is held."""
    return next(op for op in module.body.operations if op.operation.name == "func.func")


def _call_unless_it_has_a_rule(composite: re.Match[str]) -> str:
    return composite[0] if composite[1] in RULES else f"func.call {composite[3]}({composite[2]}) : ("


def _run(passes: Sequence[str], module: Any) -> None:
    for name in passes:
        try:
            manager = passmanager.PassManager.parse(f"builtin.module({name})", mlir.context())
        except ValueError:  # in this release of jaxlib it works on functions
            manager = passmanager.PassManager.parse(f"builtin.module(func.func({name}))", mlir.context())
        manager.run(module.operation)


def name_of(op: Any) -> str:
    attribute = _CALLS.get(op.operation.name)
    return str(ir.StringAttr(op.attributes[attribute]).value if attribute else op.operation.name)


def ops_in_doubt(outer: Any, in_main: bool = True) -> Iterator[tuple[Any, bool]]:
    """Yields the ops that plain Shardy may get wrong, and whether each stands in `main` itself."""
    for op in (op for region in outer.regions for block in region.blocks for op in block.operations):
        if op.operation.name in _CALLS or op.operation.name in RULES:
            yield op, in_main and bool(mlir.line_of(str(op.location)))
        yield from ops_in_doubt(op, False)


def results_of(op: Any) -> list[Any]:
    """Returns an op's results, or for a tuple the elements that are taken out of it, in order."""
    if not gives_tuple(op):
        return list(op.results)
    parts = {ir.IntegerAttr(use.owner.attributes["index"]).value: use.owner for use in op.results[0].uses}
    return [parts[index].results[0] for index in sorted(parts)]


def gives_tuple(op: Any) -> bool:
    return any(str(result.type).startswith("tuple") for result in op.results)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape) if str(value.type).startswith("tensor") else ()


def rule_of(op: Any) -> list[str] | None:
    attributes = ", ".join(f"{key} = {value}" for key, value in attributes_of(op).items())
    return words_of(
        name_of(op), Call(list(map(shape_of, op.operands)), list(map(shape_of, results_of(op))), attributes)
    )


def _write_rule(op: Any) -> None:
    """Writes an op's rule on it, for the propagation."""
    words = rule_of(op)
    if words is None or name_of(op) in AMENDED or gives_tuple(op):
        return
    sizes: dict[object, int] = {}
    factors = []
    for number, (word, shape) in enumerate(
        zip(words, map(shape_of, [*op.operands, *op.results]), strict=True)
    ):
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


def spec_of(value: Any) -> Spec:
    if isinstance(value.owner, ir.Block):
        number, outer = ir.BlockArgument(value).arg_number, value.owner.owner
        if "arg_attrs" in outer.attributes:
            return spec_in(str(ir.ArrayAttr(outer.attributes["arg_attrs"])[number]))
        return spec_of(outer.operands[number]) if outer.operation.name == "stablehlo.while" else ()
    attributes = value.owner.attributes
    for name in ("sdy.sharding", "sharding"):  # of an op, and of a constraint
        if name in attributes:
            return spec_in(_SHARDING.findall(str(attributes[name]))[ir.OpResult(value).result_number])
    return ()
