"""Reads an MLIR module into graphs: inlines calls, folds tuples, and turns markers into roles."""

import re
from typing import Any, cast

from ttchop.ir.shardings import CONSTRAINT, names_axes_by_position
from ttchop.ir.text import UnreadableError
from ttchop.ir.worker.constants import Resources, as_stablehlo
from ttchop.ir.worker.functions import MAX_DEPTH, callees, entry_points, functions_by_module
from ttchop.ir.worker.graph import Graph, Op, RegionBlock, Role, Value
from ttchop.ir.worker.mlir import line_of
from ttchop.ir.worker.weight_dtypes import weight_dtype_in

# The exporter wraps each input in a custom call of this name, followed by ".ROLE.INDEX".
PLACEHOLDER_MARKER = "ttchop.slot"
RESULT_MARKER = "ttchop.result"  # and each result in one of this name

_DIALECTS = ("stablehlo", "chlo", "func")
_SHARDING_HINTS = (
    "sdy.sharding_constraint",
    "sdy.reshard",
    "sdy.propagation_barrier",
    # Shardy's collectives move a tensor's shards, and leave its value as it is.
    "sdy.all_gather",
    "sdy.all_reduce",
    "sdy.all_slice",
    "sdy.all_to_all",
    "sdy.collective_permute",
    "sdy.reduce_scatter",
    "Sharding",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
)
# These convert between a whole tensor and one chip's shard of it.
_SHARD_CONVERSIONS = (
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
)
# These say where an op came from or where its data lives, not what it computes.
_DROPPED_ATTRIBUTE = re.compile(
    r"(sdy\.|mhlo\.sharding|mhlo\.original|ttcore\.|ttir\.).*|xla_shape|result_layout"
)
_ROLE = re.compile(r'argument_type(?: = "|<)(input|parameter|constant)')


def read_graphs(module: Any) -> dict[str, Graph]:
    """Returns the graph of each entry point, by name. A name that an earlier module has gets a ' added."""
    graphs: dict[str, Graph] = {}
    resources = Resources(module)
    for functions in functions_by_module(module.operation):
        for name in entry_points(functions):
            graph = _Reader(functions, resources).graph(name)
            while name in graphs:
                name += "'"
            graphs[name] = graph
    return graphs


def attributes_of(op: Any) -> dict[str, str]:
    """Returns the text of each attribute. The bindings abort on `.attr` if it holds complex numbers."""
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {one.name: repr(one).removeprefix(f"NamedAttribute({one.name}=")[:-1] for one in named}


def _role(text: str) -> Role:
    found = _ROLE.search(text)
    return cast(Role, found[1]) if found else "input"


class _Reader:
    """Converts the functions of one module. A `scope` maps MLIR's values to the graph's."""

    def __init__(self, functions: dict[str, Any], resources: Resources) -> None:
        self.functions = functions
        self.resources = resources

    def graph(self, name: str, depth: int = 0) -> Graph:
        function = self.functions[name]
        block = function.regions[0].blocks[0]
        arguments = [Value(str(value.type), position=index) for index, value in enumerate(block.arguments)]
        if depth == 0 and "arg_attrs" in function.attributes:
            for argument, attributes in zip(arguments, function.attributes["arg_attrs"], strict=True):
                argument.role = _role(str(attributes))
                argument.weight_dtype = weight_dtype_in(str(attributes))
        ops: list[Op] = []
        results = self._inline(function, arguments, ops, {}, depth)
        return Graph(arguments, ops, results)

    def _inline(
        self, parent: Any, arguments: list[Value], into: list[Op], scope: dict[Any, Value], depth: int
    ) -> list[Value]:
        """Appends the ops of `parent`'s body to `into`, and returns what the body returns."""
        *body, last = self._enter(parent, parent.regions[0], arguments, scope, depth)
        for op in body:
            self._add(op, into, scope, depth)
        return [scope[value] for value in last.operands]

    def _enter(
        self, parent: Any, region: Any, arguments: list[Value], scope: dict[Any, Value], depth: int
    ) -> list[Any]:
        """Binds a region's arguments in `scope`, and returns its ops."""
        line = line_of(str(parent.location))
        if depth > MAX_DEPTH:
            raise UnreadableError(f"its calls and regions nest deeper than the limit of {MAX_DEPTH}", line)
        if len(region.blocks) != 1:
            raise UnreadableError(f"{parent.name} has {len(region.blocks)} blocks in a region, not one", line)
        scope.update(zip(region.blocks[0].arguments, arguments, strict=True))
        return [view.operation for view in region.blocks[0].operations]

    def _add(self, source: Any, into: list[Op], scope: dict[Any, Value], depth: int) -> None:
        """Appends one of MLIR's ops to `into`, unless it computes nothing itself, and binds its results."""
        op = Op(source.name, [scope[value] for value in source.operands], [], attributes_of(source))
        op.location = str(source.location)
        results = self._resolve(op, source, into, scope, depth)
        if results is None:
            self._complete(op, source, scope, depth)
            into.append(op)
            results = op.results
        scope.update(zip(source.results, results, strict=True))

    def _resolve(
        self, op: Op, source: Any, into: list[Op], scope: dict[Any, Value], depth: int
    ) -> list[Value] | None:
        """Returns the results of an op that computes nothing itself, or None for any other op.

        Such ops are markers, sharding hints, calls, which are inlined, and the unpacking of a known tuple.
        """
        target = op.attributes.get("call_target_name", op.name).strip('"')
        if target.startswith(PLACEHOLDER_MARKER):
            role, index = target.split(".")[-2:]
            op.operands[0].role, op.operands[0].placeholder = cast(Role, role), int(index)
            # Under XLA_USE_BF16 and its like, the device holds a narrower type than the placeholder has.
            op.operands[0].type = str(source.results[0].type)
            return op.operands
        if target == "tt.mark_argument" or (
            op.name == "func.call" and "ttcore.argument_type" in op.attributes
        ):
            for value in op.operands:
                while value.producer and value.producer.name == "stablehlo.reshape":
                    value = value.producer.operands[0]  # tt-xla reshapes small tensors around the marker
                value.role = _role(" ".join(f"{name} = {text}" for name, text in op.attributes.items()))
        if target == CONSTRAINT and not names_axes_by_position(" ".join(op.attributes.values())):
            return op.operands  # those are the axes of a dump's own mesh
        if target in ("tt.mark_argument", RESULT_MARKER, *_SHARDING_HINTS):
            return op.operands
        if op.name == "func.call":
            callee = self.functions[source.attributes["callee"].value]
            return self._inline(callee, op.operands, into, {}, depth + 1)
        if target in ("sdy.sharding_group", "xla.sdy.ShardingGroup") and not len(source.results):
            return []
        if target in _SHARD_CONVERSIONS:
            return _on_one_chip(op.operands, source.results, op)
        if op.name == "sdy.manual_computation":
            given = _on_one_chip(op.operands, source.regions[0].blocks[0].arguments, op)
            return _on_one_chip(self._inline(source, given, into, scope, depth + 1), source.results, op)
        if op.name == "stablehlo.get_tuple_element":
            packed = op.operands[0].producer
            if packed and packed.name == "stablehlo.tuple":
                return [packed.operands[int(op.attributes["index"].split()[0])]]
        return None

    def _complete(self, op: Op, source: Any, scope: dict[Any, Value], depth: int) -> None:
        """Fills in the canonical attributes, results, regions and callees of an op that is kept."""
        op.results = [Value(str(value.type), producer=op) for value in source.results]
        as_stablehlo(op)
        if op.name.partition(".")[0] not in _DIALECTS:
            hint = " (TTIR and TTNN need --harness)" if op.name.startswith(("ttir.", "ttnn.")) else ""
            raise UnreadableError(f"{op.name} is not StableHLO{hint}", line_of(op.location))
        kept = sorted(name for name in op.attributes if not _is_dropped(name, op))
        op.attributes = {name: self.resources.inlined(op.attributes[name], op) for name in kept}
        for region in source.regions:
            block = RegionBlock(
                [Value(str(value.type)) for part in region.blocks for value in part.arguments], []
            )
            for inner in self._enter(source, region, block.arguments, scope, depth + 1):
                self._add(inner, block.ops, scope, depth + 1)
            op.regions.append(block)
        for symbol, name in callees(source).items():
            op.callees[symbol] = self.graph(name, depth + 1)


def _is_dropped(attribute: str, op: Op) -> bool:
    if attribute == "mhlo.frontend_attributes":  # on any other op they are only hints, and may name a mesh
        return op.name != "stablehlo.custom_call"
    if attribute == "precision_config":  # the portable form leaves the default out, and JAX's text spells it
        return set(re.findall(r"[A-Z]+", op.attributes[attribute])) <= {"DEFAULT"}
    return bool(_DROPPED_ATTRIBUTE.fullmatch(attribute))


def _on_one_chip(values: list[Value], shards: Any, op: Op) -> list[Value]:
    """Returns `values` if each has the type of its shard, as on one chip. Else raises UnreadableError."""
    if [value.type for value in values] != [str(shard.type) for shard in shards]:
        raise UnreadableError("it is sharded over several chips", line_of(op.location))
    return values
