"""Prints a graph in canonical form: values and functions are numbered, and no location is left."""

import re

from ttchop.ir.worker.graph import CALLEE_ATTRIBUTES, Graph, Op, RegionBlock, Value


def generic_text(graph: Graph, mark: bool = True, locations: bool = False) -> str:
    """Returns a module in MLIR's generic syntax whose first function is `main`.

    With `mark`, each weight gets the marker that Tenstorrent's compiler looks for. With `locations`, the
    ops of `main` keep theirs.
    """
    printer = _Printer()
    main = printer.function("@main", graph, mark, locations)
    return "module {\n" + "".join([main, *printer.helpers]) + "}\n"


def marked(graph: Graph) -> list[Value]:
    """Returns the arguments that get a marker. Each marker is one op at the top of `main`."""
    return [value for value in graph.arguments if value.role != "input" and value.type.startswith("tensor")]


class _Printer:
    """Prints functions, numbering their values. The functions that ops name are collected in `helpers`."""

    def __init__(self) -> None:
        self.helpers: list[str] = []
        self._names: dict[Value, str] = {}
        self._count = 0

    def function(self, name: str, graph: Graph, mark: bool = False, locations: bool = False) -> str:
        lines = [f"func.func {name}({self._declare(graph.arguments, mark)}) -> ({_types(graph.results)}) {{"]
        weights = marked(graph) if mark else []
        for index, value in enumerate(weights):
            # Tenstorrent's backend marks weights this way; it lets the compiler evaluate them ahead of time.
            roles = f'{{ttcore.argument_type = "{value.role}", ttir.name = "w{index}"}}'
            attributes = {"call_target_name": '"tt.mark_argument"', "mhlo.frontend_attributes": roles}
            lines.append(self._op(Op("stablehlo.custom_call", [value], [value], attributes)))
        lines += [f"{self._op(op)} {op.location}" if locations else self._op(op) for op in graph.ops]
        return "\n".join([*lines, self._op(Op("func.return", graph.results, [])), "}\n"])

    def _define(self, value: Value) -> str:
        self._count += 1
        self._names[value] = f"%v{self._count}"
        return self._names[value]

    def _declare(self, values: list[Value], mark: bool = False) -> str:
        return ", ".join(
            f"{self._define(one)}: {one.type}{_own_dtype(one) if mark else ''}" for one in values
        )

    def _op(self, op: Op) -> str:
        text = f'"{op.name}"({", ".join(self._names[value] for value in op.operands)})'
        if op.regions:
            text += f" ({', '.join(self._region(block) for block in op.regions)})"
        if op.attributes:
            pairs = (f'"{name}" = {self._attribute(op, name)}' for name in op.attributes)
            text += f" {{{', '.join(pairs)}}}"
        results = ", ".join(self._define(value) for value in op.results)
        text += f" : ({_types(op.operands)}) -> ({_types(op.results)})"
        return f"{results} = {text}" if results else text

    def _region(self, block: RegionBlock) -> str:
        head = f"^bb0({self._declare(block.arguments)}):"
        return "\n".join(["{", head, *(self._op(op) for op in block.ops), "}"])

    def _attribute(self, op: Op, name: str) -> str:
        """Returns an attribute's text, with each function that it names printed and renamed."""
        attribute = op.attributes[name]
        if not op.callees or name not in CALLEE_ATTRIBUTES:
            return attribute
        symbols = "|".join(map(re.escape, sorted(op.callees, key=len, reverse=True)))
        return re.sub(symbols, lambda found: self._helper(op.callees[found[0]]), attribute)

    def _helper(self, callee: Graph) -> str:
        """Prints a function that an op names, and returns its new symbol."""
        index = len(self.helpers)
        self.helpers.append("")
        self.helpers[index] = self.function(f"private @f{index}", callee)
        return f"@f{index}"


def _own_dtype(argument: Value) -> str:
    return f' {{ttcore.weight_dtype = "{argument.weight_dtype}"}}' if argument.weight_dtype else ""


def _types(values: list[Value]) -> str:
    return ", ".join(value.type for value in values)
