"""Reads tt-xla's test_config files, which list the zoo's models and what each does on a card."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import yaml
from msgspec import Meta, Struct

from ttchop.errors import InputError
from ttchop.records.kinds import KINDS, Kind
from ttchop.records.machines import MACHINES, Arch, chips_of, mesh_text, one_chip_machine
from ttchop.targets.diagnose import diagnose
from ttchop.text import decode, nearest

Status = Literal[
    "EXPECTED_PASSING", "KNOWN_FAILURE_XFAIL", "NOT_SUPPORTED_SKIP", "EXCLUDE_MODEL", "UNSPECIFIED"
]
Bringup = Literal[
    "FAILED_FE_COMPILATION",
    "FAILED_TTMLIR_COMPILATION",
    "FAILED_RUNTIME",
    "INCORRECT_RESULT",
    "PASSED",
    "UNKNOWN",
    "NOT_STARTED",
]

# A reason is often an error's text, and then says more than the stage does. The first match counts.
_KIND_BY_REASON: dict[str, Kind] = {
    r"could not find valid slice": "out_of_memory",  # the rest of this error says that L1 is too small
    r"\bOOM\b": "out_of_memory",
    r"\bPCC\b": "mismatch",
    r"\bhangs?\b|\btime[sd]? ?out\b": "timeout",
    r"\babort(s|ed)?\b|SIGABRT|segfault|\bsignal \d|Fatal Python error|UNREACHABLE": "crash",
    r"failed to legalize|error: '\w+\.\w+' op\b": "unsupported",
}
_KIND_BY_STAGE: dict[Bringup | None, Kind] = {
    "FAILED_FE_COMPILATION": "trace_error",
    "FAILED_TTMLIR_COMPILATION": "unsupported",
    "FAILED_RUNTIME": "runtime_error",
    "INCORRECT_RESULT": "mismatch",
}
# These say when tt-xla runs a test and how it files the result, and change nothing in the test.
_BOOKKEEPING = ("markers", "execution_pass")

_TEST_ID = re.compile(
    r"(?P<folder>.+?/(?P<framework>pytorch|jax))(?:-(?P<variant>.+?))??"
    r"(?:-llm_(?P<phase>prefill|decode)-seq_(?P<seq>[1-9][0-9]{0,8})-batch_(?P<batch>[1-9][0-9]{0,8}))?"
    r"(?:-(?P<strategy>fsdp|megatron)-(?P<batch_split>dp|no_dp))?"
    r"-(?P<parallelism>single_device|data_parallel|tensor_parallel)"
    r"(?:-mesh_(?:(?P<mesh>[1-9][0-9]?x[1-9][0-9]?)|\w+))?-(?P<mode>inference|training)",
    re.S,
)


class TestId(Struct, frozen=True):
    """What an entry's name says of its test."""

    folder: str  # the loader's, within the zoo
    framework: str
    variant: str | None
    phase: str | None  # only a language model's own tests have this, `seq` and `batch`
    seq: int | None
    batch: int | None
    strategy: str | None  # only a tensor-parallel prefill has this, `batch_split` and `mesh`
    batch_split: str | None
    parallelism: str
    mesh: str | None
    mode: str

    def can_run_on(self, machine: str) -> bool:
        """Returns whether a machine has the chips and the mesh that the test needs."""
        if machine not in MACHINES or (self.parallelism != "single_device" and chips_of(machine) == 1):
            return False
        return self.mesh in (None, *map(mesh_text, MACHINES[machine].meshes))


class Fields(Struct, frozen=True, kw_only=True):
    """The fields of an entry that ttchop has a use for, with tt-xla's defaults."""

    status: Status = "UNSPECIFIED"
    bringup_status: Bringup | None = None
    reason: str = ""
    supported_archs: tuple[str, ...] | str = ()
    required_pcc: Annotated[float, Meta(ge=-1, le=1)] | None = None
    assert_pcc: bool = True
    batch_size: Annotated[int, Meta(ge=1, lt=10**9)] | None = None
    optimization_level: Annotated[int, Meta(ge=0, le=2)] | None = None
    enable_weight_bfp8_conversion: bool = False
    inject_custom_moe: bool = False

    @property
    def machines(self) -> tuple[str, ...]:
        """The machines that run the test."""
        named = self.supported_archs or tuple(map(one_chip_machine, get_args(Arch)))
        return (named,) if isinstance(named, str) else named

    @property
    def fails(self) -> bool:
        """Whether the test is recorded to fail. tt-xla skips those that would crash or hang its runner."""
        return self.status in ("KNOWN_FAILURE_XFAIL", "NOT_SUPPORTED_SKIP")

    @property
    def failure_kind(self) -> Kind | None:
        """The kind of finding that the reason or else the stage describes, if either describes one."""
        diagnosed = diagnose("", self.reason, compiled=True).kind
        if KINDS[diagnosed].lacks_memory:
            return diagnosed
        described = (kind for words, kind in _KIND_BY_REASON.items() if re.search(words, self.reason, re.I))
        return next(described, _KIND_BY_STAGE.get(self.bringup_status))


class Entry(Struct, frozen=True):
    """One test, as it is on one machine."""

    name: str
    test: TestId | None  # None if the name is not that of a loader's test, as with a placeholder
    machine: str
    fields: Fields
    unread: tuple[str, ...]  # the names of its other fields that may shape the test


class _TextLoader(yaml.SafeLoader):
    """Reads each plain value as text, so that a reason such as `no` or `1.10` stays as it was written."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call, unused-ignore]
        is_typed = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_typed else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that occurs twice, as tt-xla does. PyYAML would drop the first."""
        node = super().compose_mapping_node(anchor)
        seen: set[str] = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} occurs twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def read_entries(paths: Sequence[Path], arch: Arch, machine: str | None = None) -> list[Entry]:
    """Returns the entries of some files in their order, each with its machine's overrides applied.

    Without `machine`, a parallel test takes the first that it supports, one of `arch` if it can.
    """
    entries = []
    for path in paths:
        for name, value in _entries_in(path).items():
            try:
                entries.append(_entry(name, value, arch, machine))
            except msgspec.ValidationError as error:
                raise InputError(f"{path}: {name}: {error}".replace("`$.", "`")) from None
    return entries


def _entries_in(path: Path) -> dict[str, Any]:
    """Returns the entries of one file by name, unchecked."""
    try:
        top = yaml.load(decode(path.read_bytes()), _TextLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save the file as UTF-8") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).replace('in "<unicode string>", ', "at ")
        raise InputError(f"{path} is not valid YAML: {problem}") from None
    sections = ("test_config", "PLACEHOLDER_MODELS")
    if not isinstance(top, dict) or not top.keys() & sections:
        raise InputError(f"{path} is not one of tt-xla's test_config files: it has no key test_config")
    for key in top:
        if key not in sections and _TEST_ID.fullmatch(str(key)):
            raise InputError(f"{path}: {key} must be indented, to stand under test_config")
    try:
        tables = [msgspec.convert(top.get(section) or {}, dict[str, Any]) for section in sections]
    except msgspec.ValidationError:
        raise InputError(f"{path}: test_config must map each test's name to its fields") from None
    return tables[0] | tables[1]


def _entry(name: str, value: object, arch: Arch, machine: str | None) -> Entry:
    parts = _TEST_ID.fullmatch(name)
    test = msgspec.convert(parts.groupdict(), TestId, strict=False) if parts else None
    own = msgspec.convert(value or {}, dict[str, Any])
    overrides = msgspec.convert(own.get("arch_overrides") or {}, dict[str, dict[str, Any] | None])
    for unknown in sorted(overrides.keys() - MACHINES.keys()):
        hint = f"The nearest is {nearest(unknown.lower(), MACHINES)}."
        raise msgspec.ValidationError(f"arch_overrides names no machine of tt-xla's: {unknown}. {hint}")
    if not machine and test and test.parallelism != "single_device":
        supported = msgspec.convert({"supported_archs": own.get("supported_archs") or ()}, Fields).machines
        able = list(filter(test.can_run_on, supported))
        machine = min(able, key=lambda one: MACHINES[one].arch != arch, default=None)
    machine = machine or one_chip_machine(arch)
    given = {key: one for key, one in (own | (overrides.get(machine) or {})).items() if one is not None}
    for key in given.keys() & {"status", "bringup_status"}:
        given[key] = str(given[key]).strip().upper()
    read = (*Fields.__struct_fields__, *_BOOKKEEPING, "arch_overrides")
    return Entry(
        name,
        test,
        machine,
        msgspec.convert(given, Fields, strict=False),
        tuple(key for key in given if key not in read),
    )
