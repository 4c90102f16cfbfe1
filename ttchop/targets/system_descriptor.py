"""Makes the system descriptor of a machine from that of one chip, so that the compiler needs no device.

A descriptor is a flatbuffer, whose references all point forwards. So a new root goes in front of the old
buffer, with lists that name the old chip once for each of the machine's. The compiler needs no links between
them. The fields' numbers are those of tt-mlir's system_desc.fbs and types.fbs.
"""

import struct

from ttchop.records.machines import MachineInfo

VARIABLE = "TT_COMPILE_ONLY_SYSTEM_DESC"
PLUGINS_FILE = "tt_pjrt_system_descriptor"  # which a client writes into TMPDIR as it opens
_VERSION, _STRINGS, _SYSTEM = 0, (1, 2, 3), 4  # of the root
_CPUS, _CHIPS, _CAPABILITIES = 0, 1, 3  # of the system
_GRID = 1  # of a chip


def widened(one_chip: bytes, machine: MachineInfo) -> bytes:
    """Returns the descriptor of a machine whose chips are like this one, but for their number of cores."""
    old, new, count = _Old(one_chip), _New(), machine.chips
    root = old.target(4)
    system = old.target(old.field(root, _SYSTEM))
    chip = old.target(old.target(old.field(system, _CHIPS)) + 4)
    capability = old.word(old.target(old.field(system, _CAPABILITIES)) + 4)
    struct.pack_into("<2i", old.data, old.field(chip, _GRID), *reversed(machine.cores))

    new.words(0, 0)  # the size and the root
    new.data += one_chip[8:12]  # the file's identifier
    version, *strings, to_system = new.table(4, [12, 4, 4, 4, 4])
    new.data[version : version + 12] = one_chip[old.field(root, _VERSION) :][:12]
    cpus, chips, indexes, capabilities, coordinates, channels = new.table(to_system, [4] * 6)
    first_chip = new.vector(chips, count, [0] * count)
    new.vector(indexes, count, list(range(count)))
    new.vector(capabilities, count, [capability] * count)
    new.vector(coordinates, count, [0] * 4 * count)
    new.vector(channels, 0, [])

    new.data += bytes(-len(new.data) % 16)  # the old buffer keeps its alignment
    kept = {place: old.target(old.field(root, name)) for place, name in zip(strings, _STRINGS, strict=True)}
    kept |= {cpus: old.target(old.field(system, _CPUS))} | {first_chip + 4 * n: chip for n in range(count)}
    for place, target in kept.items():
        new.point(place, len(new.data) + target)
    new.data += old.data
    struct.pack_into("<I", new.data, 0, len(new.data) - 4)
    return bytes(new.data)


class _Old:
    """Reads a flatbuffer. Each method takes and returns positions in it."""

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)

    def word(self, place: int, kind: str = "<I") -> int:
        return int(struct.unpack_from(kind, self.data, place)[0])

    def target(self, reference: int) -> int:
        return reference + self.word(reference)

    def field(self, table: int, number: int) -> int:
        return table + self.word(table - self.word(table, "<i") + 4 + 2 * number, "<H")


class _New:
    """Writes a flatbuffer from its front."""

    def __init__(self) -> None:
        self.data = bytearray()

    def words(self, *values: int) -> None:
        self.data += struct.pack(f"<{len(values)}I", *values)

    def point(self, reference: int, target: int) -> None:
        struct.pack_into("<I", self.data, reference, target - reference)

    def table(self, reference: int, sizes: list[int]) -> list[int]:
        """Appends a table whose fields have these sizes, and returns their positions."""
        offsets = [4 + sum(sizes[:number]) for number in range(len(sizes))]
        layout = struct.pack(f"<{2 + len(sizes)}H", 4 + 2 * len(sizes), 4 + sum(sizes), *offsets)
        layout += bytes(-len(layout) % 4)
        self.data += layout
        start = len(self.data)
        self.point(reference, start)
        self.data += struct.pack("<i", len(layout)) + bytes(sum(sizes))
        return [start + offset for offset in offsets]

    def vector(self, reference: int, length: int, content: list[int]) -> int:
        """Appends a vector, and returns the position of its first item."""
        self.point(reference, len(self.data))
        self.words(length, *content)
        return len(self.data) - 4 * len(content)
