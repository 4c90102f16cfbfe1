"""A model's unique ops, exported and not yet tested, for a caller that picks among them."""

from contextlib import closing, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ttchop.deps.check import changes, edited_meanwhile
from ttchop.engine.analysis import load_model
from ttchop.engine.build_cache import build_parts
from ttchop.engine.export_cache import ExportCache
from ttchop.engine.findings import observations_of, unexplained
from ttchop.engine.model import folder_of
from ttchop.engine.session import Session
from ttchop.engine.state import BuildState
from ttchop.engine.walk import Visit
from ttchop.frontends import choice
from ttchop.records.capture import Capture
from ttchop.records.kinds import Kind
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.records.run import Origin
from ttchop.records.targets import Target
from ttchop.records.verdict import Program
from ttchop_cache import key_of


class ListedOp(Struct, frozen=True):
    program: Program
    origins: tuple[Origin, ...]  # one for each occurrence


class Gap(Struct, frozen=True):
    """A part of the model that gave no program: its export failed, or it fell back to the host."""

    kind: Kind
    origin: Origin
    message: str


class OpList(Struct, frozen=True):
    model_class: str
    ops: tuple[ListedOp, ...]
    gaps: tuple[Gap, ...]
    notes: tuple[str, ...]
    manifest: Manifest


def list_ops(session: Session, spec: ModelSpec, target: Target) -> OpList:
    """Like a build's result, it is reused with no worker while all that it read is unchanged."""
    store, folder, account = session.store, folder_of(spec), BuildState()
    key = key_of(build_parts(spec, target, store) | choice.build_parts(spec, target, store))
    with suppress(msgspec.DecodeError):
        known = msgspec.msgpack.decode(store.get("listing", key, share=False) or b"", type=OpList)
        if not any(changes(known.manifest, store, folder)):
            return known
    session.servers.start(spec)
    worker, capture, _ = load_model(session, spec, folder, target, account)
    with closing(worker):
        visits = _visits(
            capture, ExportCache(session, worker, capture, folder, account, choice.borrowed(spec, target))
        )
    gaps = (Gap(fault.kind, fault.origin, fault.message) for fault in unexplained(observations_of(visits)))
    notes = (*capture.notes, *(note for visit in visits for note in visit.exported.export.notes))
    listing = OpList(
        model_class=capture.nodes[0].class_name,
        ops=_unique_ops(visits),
        gaps=tuple(dict.fromkeys(gaps)),
        notes=tuple(dict.fromkeys(notes)),
        manifest=replace(account.read, stamps={}),
    )
    if account.reusable and not edited_meanwhile(account.read, store, folder):
        texts = [op.program.text for op in listing.ops]
        store.put("listing", key, msgspec.msgpack.encode(listing), texts, share=False)
    return listing


def _visits(capture: Capture, exporter: ExportCache) -> list[Visit]:
    """The outermost calls, and the calls within any that cannot be exported."""
    visits: dict[int | None, Visit] = {}
    for index, call in enumerate(capture.calls):
        above = visits.get(call.caller)
        if call.caller is None or (above and above.exported.export.error):
            visits[index] = Visit(index, call, exporter.export(index), [], above)
    return list(visits.values())


def _unique_ops(visits: list[Visit]) -> tuple[ListedOp, ...]:
    found: dict[Program, list[Origin]] = {}
    for visit in visits:
        for graph in visit.exported.export.graphs:
            # Only the harness can split TTIR, so such a graph has no ops here.
            for program, steps in [(op.program, op.steps) for op in graph.ops] or [(graph.program, (0,))]:
                found.setdefault(program, []).extend(map(visit.origin, steps))
    return tuple(ListedOp(program, tuple(origins)) for program, origins in found.items())
