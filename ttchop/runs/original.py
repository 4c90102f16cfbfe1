"""Reads a folder of the original ttchop as a run.

All that such a folder holds of a result is unique_modules.json. A pass there means that the ops of the first
module of a group ran one by one on a card: no whole graph was tested, and no host fallback or number was
seen.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from ttchop.errors import InputError
from ttchop.records.cause import normalize_message
from ttchop.records.depths import Stage
from ttchop.records.front_ends import ORIGINAL
from ttchop.records.kinds import Kind
from ttchop.records.module_paths import ROOT, ModulePath, is_within, unaliased
from ttchop.records.options import Options
from ttchop.records.run import (
    FAILING,
    PASSING,
    Analysis,
    Finding,
    ModelRun,
    Module,
    Origin,
    Provenance,
    Run,
    Signature,
    Status,
    Toolchain,
    UniqueModule,
    Work,
)
from ttchop.text import decode
from ttchop_cache.digests import Key, digest

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")
# The original lists these in place of ops when its test run ended without a report.
_PSEUDO_OPS: dict[str, Kind] = {"TIMEOUT": "timeout", "ERROR": "crash", "PYTEST_FAILED": "crash"}
_LAST_STEP = re.compile(r"Last step successfully finished: (?:\w+\.)?GENERATED_(\w+)")
_STAGES: dict[str, Stage] = {"STABLE_HLO": "stablehlo", "TTIR": "ttir", "TTNN": "ttnn"}


def original_module_path(name: str) -> ModulePath:
    """Returns the module path that a name in the original's files stands for.

    Its revisions wrote the root in several ways, but never as `root`, so that is a module of that name.
    """
    return ModulePath(name) if name == "root" else unaliased(name)


class _OriginalFailedOp(Struct, frozen=True):
    """One entry of a group's `failed_ops`."""

    op_name: str | None = None
    error_message: str | None = None


class _ListedModule(Struct, frozen=True):
    """One entry of the file's `modules`: the modules that the original took to be alike."""

    module_path: str
    id: str = ""
    class_name: str = ""
    input_shapes: tuple[str, ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_shapes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    parameters: dict[str, Any] = {}
    occurrences: tuple[str, ...] = ()
    status: str | None = None
    failed_ops: tuple[_OriginalFailedOp, ...] | None = None

    @property
    def paths(self) -> tuple[ModulePath, ...]:
        """Each occurrence once. The first is the one that was tested."""
        return tuple(dict.fromkeys(map(original_module_path, (self.module_path, *self.occurrences))))


class _OriginalMetadata(Struct, frozen=True):
    """The file's `metadata`."""

    load_fn_name: str = ""
    model_class: str = "model"
    timestamp: str = ""
    hostname: str = "unknown"
    device_arch: str = "unknown"
    front_end: str | None = None  # only this ttchop writes it


class _OriginalFile(Struct, frozen=True):
    """The parts of the original's unique_modules.json that a run is made from."""

    modules: tuple[_ListedModule, ...]
    metadata: _OriginalMetadata = _OriginalMetadata()


def read_original(data: bytes, where: str) -> Run:
    """Returns the run that a unique_modules.json describes. `where` is the path of that file."""
    try:
        file = msgspec.json.decode(decode(data), type=_OriginalFile)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{where} is damaged: {error}") from None
    if file.metadata.front_end is not None:
        raise InputError(f"the folder of {where} is damaged: its run.json is missing")
    if not file.modules:
        raise InputError(f"{where} is damaged: it lists no modules")
    meta = file.metadata
    return Run(
        id=f"original-{digest(data)[:6]}",
        created=meta.timestamp,
        version=ORIGINAL,
        subject=where,
        models=(ModelRun(name=meta.model_class, analysis=_analysis(file), work=Work()),),
    )


def _analysis(file: _OriginalFile) -> Analysis:
    meta = file.metadata
    modules = _modules(file.modules)
    below = [group.status for group in file.modules if ROOT not in group.paths]
    arch = next((name for name in ("wormhole", "blackhole") if name in meta.device_arch.lower()), "unknown")
    return Analysis(
        model_class=meta.model_class,
        model=meta.load_fn_name,
        command=(),
        analysed_at=meta.timestamp,
        hostname=meta.hostname,
        options=Options(root_only=set(below) == {"skipped"}),
        toolchain=Toolchain(front_end=ORIGINAL, target="device", arch=arch, plugin="not recorded", parts={}),
        provenance=Provenance(),
        modules=modules,
        units=tuple(_unit(group) for group in file.modules),
        tests={},
        findings=_findings(file.modules),
    )


def _status(group: _ListedModule) -> tuple[Status, str]:
    """Returns a group's status, and for a skipped group the note that says why."""
    called = group.input_shapes or group.output_shapes or group.class_name in _CONTAINERS
    if group.status == "inherited_success" and not called:
        return "skipped", "never called"
    status = next((known for known in (*PASSING, *FAILING) if known == group.status), None)
    return (status, "") if status else ("skipped", "" if group.status == "skipped" else "it has no status")


def _unit(group: _ListedModule) -> UniqueModule:
    status = _status(group)[0]
    return UniqueModule(
        id=group.id or group.paths[0],
        key=Key(""),
        class_name=group.class_name,
        occurrences=group.paths,
        signature=Signature(**{name: getattr(group, name) for name in Signature.__struct_fields__}),
        status=status,
        evidence="ran" if status in PASSING else None,
    )


def _modules(groups: tuple[_ListedModule, ...]) -> tuple[Module, ...]:
    """Returns the module tree, parents first. A module's parent is its nearest ancestor that is listed."""
    by_path = {path: group for group in groups for path in group.paths}
    by_path.setdefault(ROOT, _ListedModule(module_path=ROOT, status="skipped"))
    modules = []
    for path in sorted(by_path, key=lambda path: 0 if path == ROOT else 1 + path.count(".")):
        group = by_path[path]
        status, note = _status(group)
        parent = ModulePath(path.rpartition(".")[0])
        while parent and parent not in by_path:
            parent = ModulePath(parent.rpartition(".")[0])
        # The original groups modules that behave differently, and tests only the first of each group.
        tested = path == group.paths[0]
        modules.append(
            Module(
                path=path,
                parent=None if path == ROOT else parent or ROOT,
                class_name=group.class_name,
                container=group.class_name in _CONTAINERS,
                status=status,
                evidence="ran" if status in PASSING and tested else None,
                units=(group.id or group.paths[0],),
                note=note,
            )
        )
    return tuple(modules)


def _findings(groups: tuple[_ListedModule, ...]) -> tuple[Finding, ...]:
    """Returns one finding for each cause, owned by the deepest modules that list it.

    The original lists a failing op again at each ancestor.
    """
    found: dict[str, Finding] = {}
    owners: dict[str, dict[ModulePath, None]] = {}
    for group in groups:
        for finding in _failures(group, groups):
            found.setdefault(finding.id, finding)
            owners.setdefault(finding.id, {}).update(dict.fromkeys(group.paths))
    findings = []
    for name, paths in owners.items():
        deepest = tuple(p for p in paths if not any(other != p and is_within(other, p) for other in paths))
        origins = tuple(Origin(path) for path in deepest)
        findings.append(msgspec.structs.replace(found[name], modules=deepest, origins=origins))
    return tuple(findings)


def _failures(group: _ListedModule, groups: tuple[_ListedModule, ...]) -> list[Finding]:
    """Returns a group's failures, as findings that have no modules yet.

    A group that failed with no op recorded has none if a failure below it explains that.
    """
    if group.status == "ir_export_failed":
        return [_finding("trace_error", None, "IR export failed", None)]
    if group.status != "failed":
        return []
    if group.failed_ops:
        return [_op_finding(op) for op in group.failed_ops]
    failing = (path for other in groups if other.status in FAILING for path in other.paths)
    if any(path not in group.paths and is_within(path, group.paths[0]) for path in failing):
        return []
    return [_finding("runtime_error", None, "failed, with no op recorded", None)]


def _op_finding(op: _OriginalFailedOp) -> Finding:
    """Returns the finding for a failed op, with its kind and stage read from the error message."""
    message = " ".join((op.error_message or "").split())
    if op.op_name in _PSEUDO_OPS:
        return _finding(_PSEUDO_OPS[op.op_name], None, f"{op.op_name}: {message}", None)
    step = _LAST_STEP.search(message)
    if (step and step[1] in _STAGES) or "failed to legalize" in message:
        return _finding("unsupported", op.op_name, message, _STAGES.get(step[1]) if step else None)
    memory = "Out of Memory" in message or "circular buffers" in message
    return _finding("out_of_memory" if memory else "runtime_error", op.op_name, message, "compiled")


def _finding(kind: Kind, op: str | None, message: str, stage: Stage | None) -> Finding:
    cause = digest(f"{op} {normalize_message(message)}".encode())[:8]
    return Finding(
        id=f"{kind}-{cause}",
        kind=kind,
        fails=True,
        op=op,
        torch_op=None,
        modules=(),
        source=None,
        origins=(),
        message=message,
        stage=stage,
    )
