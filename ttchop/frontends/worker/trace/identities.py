"""Tells which arguments of a trace's graphs are the same tensor, so that its memory counts once."""

from collections.abc import Container, Sequence

from ttchop.ir.worker.graph import Value


class Identities:
    """Numbers the arguments of one graph after another. See SplitGraph.tensors."""

    def __init__(self, own: int, written: Container[int], kept: Container[int] = ()) -> None:
        """The first `own` placeholders are the call's tensors, and it wrote to those in `written`.

        Of the others, the model keeps those in `kept`.
        """
        self._kept = kept
        self._own = own
        self._renumbered: dict[int, int] = {}
        self._written = written
        self._written_types: dict[int, str] = {}  # of those that a graph has taken so far

    def of(self, arguments: Sequence[Value]) -> tuple[int | None, ...]:
        """Returns the numbers for the next graph's arguments.

        After a graph break, a tensor that was written to comes back as a new placeholder. So an argument
        that the call made is taken for such a tensor if it has its type. A wrong guess only counts less.
        """
        taken = {one.placeholder for one in arguments}
        free = {number: its_type for number, its_type in self._written_types.items() if number not in taken}
        numbers = []
        for argument in arguments:
            number = argument.placeholder
            if number is None or (number >= self._own and number not in self._kept):
                number = next((one for one, its_type in free.items() if its_type == argument.type), None)
                free = {one: its_type for one, its_type in free.items() if one != number}
            elif number in self._written:
                self._written_types[number] = argument.type
            numbers.append(number)
        return tuple(numbers)

    def stable(self, number: int) -> int:
        """Returns the number to store. That of a tensor which the call made goes by the order of asking.

        Its placeholder's would depend on how many more a link has made.
        """
        if 0 <= number < self._own:
            return number
        return self._renumbered.setdefault(number, self._own + len(self._renumbered))
