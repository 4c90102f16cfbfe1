"""Puts a graph's calls together as a script."""

import re
import textwrap
from typing import NamedTuple

from ttchop.ir.translate import UntranslatableError, frame
from ttchop.ir.translate.allocated import allocated
from ttchop.ir.translate.bridges import bridge_for
from ttchop.ir.translate.calls import Invocation, invocation_of, loading
from ttchop.ir.translate.graph import Call, Graph, read_graph
from ttchop.ir.translate.lockstep import in_lockstep
from ttchop.records.machines import ONE_CHIP, mesh_text

_WIDTH, _INDENT = 110, "    "
_CONFIG = re.compile(r"ttnn\.\w*Config\(")


class Script(NamedTuple):
    """A script, and the graph that it computes."""

    text: str
    graph: Graph
    calls: dict[int, Call]  # by the line on which each begins


def translate(ttnn: str, inputs: frame.Inputs = "saved") -> Script:
    """Returns the script for a program's TTNN IR. Raises UntranslatableError.

    If the program is for a mesh, a script that is about its numbers runs the chips in lockstep on one.
    """
    graph, body = read_graph(ttnn), _Body()
    where = frame.ON_ONE_CHIP
    if graph.mesh != ONE_CHIP:
        for_numbers = inputs in ("saved", "seeded")
        where = (frame.IN_LOCKSTEP if for_numbers else frame.ON_A_MESH).format(mesh=mesh_text(graph.mesh))
        graph = in_lockstep(graph) if for_numbers else graph
    if inputs == "allocated":
        graph = allocated(graph)
    for number, argument in enumerate(graph.arguments):
        body.assign(argument.name, loading(f"inputs[{number}]", argument.type))
    for call in graph.calls:
        body.add(call)
    body.lines += _wrapped("return [", [value.name for value in graph.results], "]")

    about, arch, on_mesh = frame.ABOUT_INPUTS[inputs], graph.arch.capitalize(), graph.mesh != ONE_CHIP
    head = frame.HEAD.format(where=where, values=about, cores=graph.cores, arch=arch).splitlines()
    head += [f"MESH = {graph.mesh}  # the rows and columns of chips"] if on_mesh else []
    if inputs != "saved":
        head += _wrapped("INPUT_SHAPES = [", [str(one.type.shape) for one in graph.arguments], "]", "")
    head += [f"{name} = {code}" for code, name in body.configs.items()]
    head += ["", "", "def forward(device, inputs):"]
    forward = "\n".join([*head, *body.lines, ""])
    helpers = [*body.bridges.values(), frame.OPEN_MESH if on_mesh else frame.OPEN_CHIP, frame.HELPERS]
    text = "\n\n".join([forward, *helpers, frame.MAIN[inputs], frame.END])
    return Script(text, graph, {len(head) + 1 + at: call for at, call in body.calls.items()})


class _Body:
    """The lines of the function `forward`, and the configs that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.calls: dict[int, Call] = {}  # by an index of `lines`
        self.configs: dict[str, str] = {}  # expression -> name
        self.bridges: dict[str, str] = {}  # function -> code
        self._source_line: int | None = None

    def add(self, call: Call) -> None:
        if call.op == "deallocate":
            if call.attributes != {"force": False} or len(call.operands) != 1:
                raise UntranslatableError("ttnn.deallocate by force")
            # Like the op, it frees the buffer unless another tensor is a view of it.
            self.lines.append(f"{_INDENT}del {call.operands[0].name}")
            return
        if call.source_line and call.source_line != self._source_line:
            self._source_line = call.source_line
            self.lines += ["", f"{_INDENT}# StableHLO line {call.source_line}"]
        invocation = invocation_of(call)
        if bridge := bridge_for(call):
            invocation = invocation._replace(function=bridge.function)
            self.bridges[bridge.function] = bridge.code
        self.calls[len(self.lines)] = call
        self.assign(", ".join(value.name for value in call.results), invocation)

    def assign(self, names: str, invocation: Invocation) -> None:
        arguments = [
            f"{keyword}={self._short(keyword, code)}" if keyword else self._short("memory_config", code)
            for keyword, code in invocation.arguments
        ]
        self.lines += _wrapped(f"{names} = {invocation.function}(".removeprefix(" = "), arguments, ")")

    def _short(self, keyword: str, code: str) -> str:
        """Returns a name for a config, which is defined once at the top, and other code as it is."""
        if not _CONFIG.match(code):
            return code
        stem = keyword.removesuffix("_config").removesuffix("_kernel").upper()
        return self.configs.setdefault(code, f"{stem}_{len(self.configs) + 1}")


def _wrapped(opening: str, items: list[str], closing: str, indent: str = _INDENT) -> list[str]:
    """Returns the lines of a call or a list: one if it fits, and else the items on lines of their own."""
    if len(line := f"{indent}{opening}{', '.join(items)}{closing}") <= _WIDTH:
        return [line]
    inner = indent + _INDENT
    # textwrap breaks at spaces alone, so these are kept out of each item that fits a line.
    whole = [item.replace(" ", "\0") if len(item) < _WIDTH - len(inner) else item for item in items]
    lines = textwrap.wrap(
        ", ".join(whole), _WIDTH - len(inner), break_long_words=False, break_on_hyphens=False
    )
    return [indent + opening, *(inner + line.replace("\0", " ") for line in lines), indent + closing]
