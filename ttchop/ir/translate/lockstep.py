"""Rewrites a mesh's graph for one chip, which makes each call once for every chip of the mesh.

The host does what the chips would do together, so no collective's kernel runs. Each argument and each result
becomes one for every chip, in the order of the chips.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.calls import ON_THE_HOST, invocation_of, named_operands
from ttchop.ir.translate.graph import Call, Graph, Value
from ttchop.ir.translate.settings import code_of
from ttchop.records.machines import ONE_CHIP, Mesh, chips_in

ALONG_AN_AXIS = ("all_gather", "all_reduce", "reduce_scatter", "mesh_partition", "distributed_rms_norm")
BETWEEN_TWO = "point_to_point"
NEEDLESS = ("create_global_semaphore", "reset_global_semaphore")
# What these compute depends on the chip's place in the mesh, and the host has no stand-in for them.
NEED_A_MESH = ("all_to_all_combine", "all_to_all_dispatch", "moe_expert_token_remap")


def in_lockstep(graph: Graph) -> Graph:
    """Returns the graph for one chip that computes what all of its mesh would. Raises UntranslatableError."""
    if graph.mesh == ONE_CHIP:
        return graph
    chips = _Chips(graph.mesh)
    arguments = [part for value in graph.arguments for part in chips.new(value)]
    calls = [made for call in graph.calls for made in chips.calls_for(call)]
    results = [part for value in graph.results for part in chips.parts[value]]
    return graph._replace(arguments=arguments, calls=calls, results=results, mesh=ONE_CHIP)


class _Chips:
    """Knows each chip's part of every value so far."""

    def __init__(self, mesh: Mesh) -> None:
        self.parts: dict[Value, list[Value]] = {}
        self._mesh = mesh
        self._all = range(chips_in(mesh))
        self._holders: Counter[Value] = Counter()  # how many of the mesh's values have this as a part

    def new(self, value: Value) -> list[Value]:
        return self._hold(value, [self._part(value, chip) for chip in self._all])

    def calls_for(self, call: Call) -> Iterator[Call]:
        if call.op in NEED_A_MESH:
            raise UntranslatableError(f"ttnn.{call.op} for chips in lockstep")
        if call.op in (*ALONG_AN_AXIS, BETWEEN_TWO):
            invocation_of(call)  # the host must not pass over an attribute that nobody knows
            if len(call.results) != 1:
                raise UntranslatableError(f"ttnn.{call.op} with {len(call.results)} results")
        if call.op == "deallocate":
            for part in (part for value in call.operands for part in self.parts.get(value, ())):
                self._holders[part] -= 1
                yield from [] if self._holders[part] else [call._replace(operands=[part])]
        elif call.op == BETWEEN_TWO:
            yield self._sent(call)
        elif call.op in ALONG_AN_AXIS:
            [result] = call.results
            yield from (self._exchanged(call, chip, part) for chip, part in enumerate(self.new(result)))
        elif call.op not in NEEDLESS:
            results = list(map(self.new, call.results))
            for chip in self._all:
                operands = [self.parts[value][chip] for value in call.operands]
                yield call._replace(operands=operands, results=[parts[chip] for parts in results])

    def _sent(self, call: Call) -> Call:
        """Returns the copy from one chip to another. The others keep what the last operand has."""
        sender, receiver = (
            self._chip_at(call.attributes.get(f"{end}_coord")) for end in ("sender", "receiver")
        )
        [result], parts = call.results, list(self.parts[call.operands[-1]])
        parts[receiver] = self._part(result, receiver)
        self._hold(result, parts)
        return _on_the_host(call, "{0}", [self.parts[call.operands[0]][sender]], parts[receiver])

    def _exchanged(self, call: Call, chip: int, result: Value) -> Call:
        """Returns the call that gives one chip its result of a collective."""
        group, parts = self._group(call, chip), self.parts[call.operands[0]]
        operands, own = [parts[one] for one in group], group.index(chip)
        each = f"[{', '.join(f'{{{number}}}' for number in range(len(group)))}]"
        match call.op, call.attributes:
            case "all_reduce", _:
                formula = f"sum({each})"
            case "all_gather", {"all_gather_dim": int(axis)}:
                formula = f"np.concatenate({each}, {axis})"
            case "reduce_scatter", {"scatter_dim": int(axis)}:
                formula = f"np.split(sum({each}), {len(group)}, {axis})[{own}]"
            case "mesh_partition", {"dim": int(axis)}:
                formula, operands = f"np.split({{0}}, {len(group)}, {axis})[{own}]", [parts[chip]]
            case "distributed_rms_norm", {"epsilon": float(epsilon)} if "residual_input_tensor" not in (
                named := named_operands(call)
            ):
                mean = f"np.square(np.concatenate({each}, -1)).mean(-1, keepdims=True)"
                formula = f"{{{own}}} / np.sqrt({mean} + {code_of(epsilon)})"
                if weight := named.get("weight"):
                    formula += f" * {{{len(group)}}}.ravel()"
                    operands.append(self.parts[weight][chip])
            case _:
                raise UntranslatableError(f"this form of ttnn.{call.op} for chips in lockstep")
        return _on_the_host(call, formula, operands, result)

    def _group(self, call: Call, chip: int) -> list[int]:
        """Returns the chips that take part in a collective with this one, in their order along its axis."""
        axis, columns = call.attributes.get("cluster_axis"), self._mesh[1]
        if axis is None:
            return list(self._all)
        if not isinstance(axis, int) or axis not in (0, 1):
            raise UntranslatableError(f"the cluster_axis of ttnn.{call.op}")
        return [one for one in self._all if divmod(one, columns)[1 - axis] == divmod(chip, columns)[1 - axis]]

    def _chip_at(self, place: object) -> int:
        match place:
            case [int(row), int(column)] if 0 <= row < self._mesh[0] and 0 <= column < self._mesh[1]:
                return row * self._mesh[1] + column
        raise UntranslatableError("a chip that is not in the mesh")

    def _hold(self, value: Value, parts: list[Value]) -> list[Value]:
        self.parts[value] = parts
        self._holders.update(parts)
        return parts

    @staticmethod
    def _part(value: Value, chip: int) -> Value:
        return value._replace(name=f"{value.name}_chip{chip}")


def _on_the_host(call: Call, formula: str, operands: Sequence[Value], result: Value) -> Call:
    return call._replace(operands=list(operands), results=[result], attributes={ON_THE_HOST: formula})
