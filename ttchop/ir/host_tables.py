"""Works out, from TTNN alone, the tables that the runtime builds on the host to run a program.

To reshape a tiled tensor, it lists each run of elements that lie together both before and after. A thin last
axis makes the runs short, and the list many times larger than the tensor.
"""

from ttchop.ir.statements import every_statement
from ttchop.ir.ttnn import Ttnn, TtnnTensor

_TILE, _LONGEST_RUN = 32, 16  # a run ends with a row of a tile's face
_BYTES_PER_RUN = 32  # four words, in a list for each tile and again in one flat list


def why_tables_do_not_fit(ttnn: str, host_budget: int | None) -> str:
    """Says that a program cannot be run within the budget, or returns "" if its tables allow that."""
    if not (host_budget and ttnn) or (tables := table_bytes(ttnn)) <= host_budget:
        return ""
    return (
        f"it was compiled and not run: the runtime's table for a reshape takes {tables} B,"
        f" beyond the host budget of {host_budget} B"
    )


def table_bytes(ttnn: str) -> int:
    """Returns a lower bound for the largest table. Each is freed before the next is built."""
    parsed, names, largest = Ttnn(ttnn), ["main"], 0
    for name in names:  # it grows as it is read
        function = parsed.function(name)
        values = dict(function.arguments)
        for found in (*function.results.values(), *function.region_arguments.values()):
            values |= found
        for statement in every_statement(function.statements):
            names += [callee for callee in parsed.callees(statement) if callee not in names]
            if statement.op == "ttnn.reshape":
                before, after = values[statement.operands[0]], values[statement.results[0]]
                assert before and after
                largest = max(largest, _of_reshape(before, after))
    return largest


def _of_reshape(before: TtnnTensor, after: TtnnTensor) -> int:
    (rows, columns), (new_rows, new_columns) = ((1, 1, *one.shape)[-2:] for one in (before, after))
    same_tiles = columns == new_columns and (rows == new_rows or rows % _TILE == new_rows % _TILE == 0)
    if same_tiles or not before.layout.tiled or not before.elements:
        return 0
    return before.elements // min(_LONGEST_RUN, columns, new_columns) * _BYTES_PER_RUN
