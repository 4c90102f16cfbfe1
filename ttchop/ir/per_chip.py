"""Turns the program that the compiler has partitioned into one that XLA runs with a replica for each chip.

The compiler has made custom calls of some composites, and dropped their decompositions, which are for whole
tensors. Such an op treats the parts of a split dimension alike. So a chip's operands are repeated to their
whole size, given to the decomposition, and the first part of the result is kept.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from ttchop.ir.locations import lowered_lines
from ttchop.ir.text import UnreadableError, without_locations
from ttchop.records.machines import Mesh
from ttchop.records.sharding import shard_shape
from ttchop.records.verdict import Program, Tensor

_TYPE = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>")
_ARGUMENT = re.compile(r"%arg\d+: (tensor<\S+>)")
_COMPUTATION = re.compile(r" *(\S+) = sdy\.manual_computation\((.*?)\).* manual_axes=\{.*?\} \((.*)\) \{")
_CUSTOM_CALL = re.compile(r"stablehlo\.custom_call @tenstorrent\.\w+\((.*?)\) .* : (\(.*)")
_COMPOSITE = re.compile(r"decomposition = @(\w+).*\} : (\(.*)")
_AXIS = re.compile(r"cluster_axis = (\d)")
_SINGLE_RESULT = re.compile(r"( *)(%\w+) = ")
# Without a channel, a collective's groups name replicas.
_FOR_PARTITIONS = re.compile(
    r"channel_handle = #stablehlo\.channel_handle<[^>]*>(, )?|(, )?use_global_device_ids"
    r"|composite_attributes = \{out_sharding.*?>\}, "
)


def per_chip(partitioned: str, program: Program, whole: str, ttir: str) -> str:
    """Returns what each chip computes, as a program whose `main` takes and returns one chip's parts.

    `whole` is the text that was partitioned. Each op keeps its line. Raises UnreadableError.
    """
    sources = {line: source for source, made in lowered_lines(partitioned).items() for line in made}
    text = _FOR_PARTITIONS.sub("", without_locations(partitioned))
    lines = text.replace("stablehlo.partition_id", "stablehlo.replica_id").split("\n")
    whole_lines, lowered, ttir_lines = whole.split("\n"), lowered_lines(ttir), ttir.split("\n")
    decompositions = "".join(whole[: whole.rindex("}")].partition("func.func private")[1:])
    helpers = [re.sub(r"@(f\d+)\b", r"@whole_\1", decompositions)]
    for number, line in enumerate(lines, 1):
        if call := _CUSTOM_CALL.search(line):
            source = sources.get(number, 0)
            if not (composite := _COMPOSITE.search(whole_lines[source - 1])):
                raise UnreadableError("a custom call stands for no composite", number)
            # For topk and argmax, the exchange between chips is added only in the next stage.
            made = "".join(ttir_lines[one - 1] for one in lowered.get(source, ()))
            gathers = re.findall(r'"ttir\.all_gather"[^"]*', made) * bool(re.search("topk|argmax", line))
            axis = _AXIS.search("".join([line, *gathers[-1:]]))
            body = _stand_in(call[2], composite[2], composite[1], program.mesh, axis and int(axis[1]))
            helpers.append(f"func.func private @chip_{number}{' '.join(body)}")
            lines[number - 1] = f"{line[: call.start()]}func.call @chip_{number}({call[1]}) : {call[2]}"
    module, _, aliases = "\n".join(_with_body_as_function(lines, program)).rpartition("\n}")
    return "\n".join([module, *helpers, "}" + aliases])


def values_by_line(text: str, function: str) -> dict[int, tuple[str, Tensor]]:
    """Returns the name and type of the result of each op of a function that has one, by the op's line."""
    lines, found = text.split("\n"), {}
    head = re.compile(rf" *func\.func (private )?@{function}\(")
    start = next(number for number, line in enumerate(lines) if head.match(line))
    indent = lines[start + 1].removesuffix(lines[start + 1].lstrip())
    for number in count(start + 1):
        if re.match(rf"{indent}(func\.)?return", lines[number]):
            break
        if (defined := _SINGLE_RESULT.match(lines[number])) and defined[1] == indent:
            # An op with regions has its type after them.
            ends = (one for one in lines[number:] if re.match(rf"{indent}[^ ^].* : .*[^{{]$", one))
            if types := _tensors(next(ends)):
                found[number + 1] = defined[2], types[-1]
    return found


def _tensors(types: str) -> list[Tensor]:
    return [Tensor(tuple(map(int, sizes.split("x")[:-1])), dtype) for sizes, dtype in _TYPE.findall(types)]


def _listed(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"tensor<{tensor}>" for tensor in tensors)


def _with_body_as_function(lines: list[str], program: Program) -> list[str]:
    """Returns the lines with the manual computation as the function `chip`, which `main` calls."""
    head = next(number for number, line in enumerate(lines) if "func.func" in line and "@main(" in line)
    start, found = next(
        ((n, m) for n, line in enumerate(lines) if (m := _COMPUTATION.match(line))), (0, None)
    )
    if found is None:
        raise UnreadableError("it has no manual computation")
    end = next(number for number in count(start) if "sdy.return" in lines[number])
    last = next(number for number in count(end + 1) if lines[number].startswith("    return"))
    results = _tensors(lines[end])
    types = {
        f"{found[1].partition(':')[0]}#{number}".removesuffix("#0" * (len(results) == 1)): one
        for number, one in enumerate(results)
    }
    declared = _tensors(" ".join(_ARGUMENT.findall(lines[head])))
    for number, (tensor, given) in enumerate(zip(declared, program.inputs, strict=True)):
        types[f"%arg{number}"] = replace(tensor, shape=shard_shape(tensor.shape, given.spec, program.mesh))
    names = re.findall(r"%[\w#]+", lines[last])
    returned = _listed([types.get(name, one) for name, one in zip(names, _tensors(lines[last]), strict=True)])
    arguments = ", ".join(f"%arg{n}: {_listed([types[f'%arg{n}']])}" for n in range(len(declared)))
    main = [
        f"func.func @main({arguments}) -> ({returned}) {{",
        *lines[head + 1 : start],
        f"{found[1]} = func.call @chip({found[2]}) : ({_listed(_tensors(found[3]))}) -> ({_listed(results)})",
        *lines[end + 2 : last],
        f"return {', '.join(names)} : {returned} }}",
    ]
    return [
        "module {",
        *[""] * (start - 2),
        " ".join(main),
        f"func.func private @chip({found[3]}) -> ({_listed(results)}) {{",
        *lines[start + 1 : end],
        lines[end].replace("sdy.return", "return"),
        *[""] * (last - end),
        *lines[last + 1 :],
    ]


def _stand_in(local: str, whole: str, decomposition: str, mesh: Mesh, axis: int | None) -> Iterator[str]:
    """Yields a function that does what a custom call does on one chip, from after its name.

    `local` and `whole` are the types of the call and of its composite. With `axis`, the chips along it share
    the op's last dimension.
    """
    (operands, results), (wholes, whole_results) = (map(_tensors, one.split("->")) for one in (local, whole))
    arguments = ", ".join(f"%a{number}: tensor<{one}>" for number, one in enumerate(operands))
    yield f"({arguments}) -> ({_listed(results)}) {{"
    names, rank = [], len(operands[0].shape)
    for number, (tensor, wanted) in enumerate(zip(operands, wholes, strict=True)):
        name = f"%a{number}"
        for dimension, (size, whole_size) in enumerate(zip(tensor.shape, wanted.shape, strict=True)):
            if size == whole_size:
                continue
            grown = replace(tensor, shape=wanted.shape[: dimension + 1] + tensor.shape[dimension + 1 :])
            if axis is not None and dimension == len(tensor.shape) - 1:
                ways, groups = 1, _groups(mesh, axis)
                op = f'"stablehlo.all_gather"({name}) <{{all_gather_dim = {dimension} : i64, {groups}}}>'
            else:
                ways = whole_size // size
                op = f"stablehlo.concatenate {', '.join([name] * ways)}, dim = {dimension}"
            name += "_"
            yield f"{name} = {op} : ({_listed([tensor] * ways)}) -> tensor<{grown}>"
            tensor = grown
        names.append(name)
    yield f"%r:{len(results)} = func.call @whole_{decomposition}({', '.join(names)}) : {whole}"
    yield "%zero = stablehlo.constant dense<0> : tensor<ui32>"
    yield from _place_along(mesh, axis, results[0].shape[-1]) if axis is not None else ()
    for number, (part, result) in enumerate(zip(results, whole_results, strict=True)):
        starts = ["%zero"] * len(part.shape)
        if axis is not None and part.shape[-1] != result.shape[-1] and len(part.shape) == rank:
            starts[-1] = "%start"
        yield f"%p{number} = stablehlo.dynamic_slice {', '.join([f'%r#{number}', *starts])},"
        yield f"sizes = {list(part.shape)} : (tensor<{result}>{', tensor<ui32>' * len(starts)})"
        yield f"-> tensor<{part}>"
    yield f"return {', '.join(f'%p{number}' for number in range(len(results)))} : {_listed(results)} }}"


def _groups(mesh: Mesh, axis: int) -> str:
    """Returns the attribute that groups the chips along an axis."""
    rows = [[row * mesh[1] + column for column in range(mesh[1])] for row in range(mesh[0])]
    groups = rows if axis else list(map(list, zip(*rows, strict=True)))
    return f"replica_groups = dense<{groups}> : tensor<{len(groups)}x{mesh[axis]}xi64>"


def _place_along(mesh: Mesh, axis: int, size: int) -> Iterator[str]:
    """Yields the ops that define `%start`, where a chip's part begins in a dimension that an axis splits."""
    yield "%chip = stablehlo.replica_id : tensor<ui32>"
    yield f"%columns = stablehlo.constant dense<{mesh[1]}> : tensor<ui32>"
    yield f"%size = stablehlo.constant dense<{size}> : tensor<ui32>"
    yield f"%place = stablehlo.{'remainder' if axis else 'divide'} %chip, %columns : tensor<ui32>"
    yield "%start = stablehlo.multiply %place, %size : tensor<ui32>"
