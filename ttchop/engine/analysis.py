"""The pipeline for a model whose result cannot be reused whole."""

import os
import platform
import socket
from contextlib import closing, suppress
from datetime import datetime

import msgspec
from msgspec.structs import replace

from ttchop.deps.check import edited_meanwhile
from ttchop.deps.declared import declare
from ttchop.deps.files import content_digest
from ttchop.deps.ownership import display
from ttchop.engine import build_cache, explain, findings
from ttchop.engine.export_cache import ExportCache
from ttchop.engine.model_workers import ModelWorker
from ttchop.engine.repro_command import command_for
from ttchop.engine.session import Session
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.shrink import shrink
from ttchop.engine.state import BuildState
from ttchop.engine.statuses import Statuses
from ttchop.engine.verdict_cache import VerdictCache
from ttchop.engine.walk import Walk
from ttchop.errors import InputError
from ttchop.frontends import choice, toolchain
from ttchop.frontends.messages import Load, Quote
from ttchop.records.capture import Capture
from ttchop.records.options import ModelSpec
from ttchop.records.run import Analysis, Finding, Provenance, Snippet, Toolchain
from ttchop.records.targets import Target
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop_cache import Store, key_of

_MOST_QUOTED = 20  # of a finding's origins


def analyse(
    session: Session,
    spec: ModelSpec,
    folder: str,
    target: Target,
    parts: dict[str, str],
    before: build_cache.CachedBuild | None,
    account: BuildState,
) -> Analysis:
    store, options = session.store, spec.options
    exporting = choice.choose(spec, target)
    versions = toolchain.versions(bool(spec.ir)) | choice.toolchain_parts(exporting, store)
    session.listener.stage("loading the model")
    session.servers.start(spec)
    session.pool(target, options.depth == "run")  # the plugin loads while torch does
    worker, capture, declared = load_model(session, spec, folder, target, account)
    with closing(worker):
        session.listener.stage("exporting and testing")
        exporter = ExportCache(session, worker, capture, folder, account, choice.borrowed(spec, target))
        tester = VerdictCache(session, target, options, account)
        walk = Walk(capture, options, target, exporter, tester, account)
        walk.run()
        faults = findings.observations_of(walk.visits)
        modules, units = Statuses(capture, walk.visits, faults, options).records()
        tests = dict(tester.tests)
        merged = findings.merge(findings.unexplained(faults), options, bool(spec.ir))
        found = [_shrunk(*pair, session, worker, tester, options.shrink_budget) for pair in merged]
        tests |= {finding.shrunk: tester.tests[finding.shrunk] for finding in found if finding.shrunk}
        snippets = _snippets(found, worker)
    notes = [*capture.notes, *(note for visit in walk.visits for note in visit.exported.export.notes)]
    analysis = Analysis(
        model_class=capture.nodes[0].class_name,
        model=", ".join(map(os.path.basename, [spec.model] if spec.model else spec.ir)),
        command=command_for(spec, folder),
        analysed_at=datetime.now().astimezone().isoformat(),
        hostname=socket.gethostname(),
        options=options,
        toolchain=Toolchain(
            front_end=exporting,
            target=target.name,
            arch=target.arch,
            plugin=target.label,
            parts=versions | {"python": platform.python_version()} | target.parts,
        ),
        provenance=_provenance(capture, declared, store, folder),
        modules=modules,
        units=units,
        tests=tests,
        findings=tuple(found),
        snippets=snippets,
        seconds=dict(account.seconds),
        notes=tuple(dict.fromkeys(notes)),
        complete=account.complete,
    )
    if analysis.complete and not analysis.tested and not found:
        if tests and target.name == "cpu":
            raise InputError(
                "there was nothing to compare: the model's results are random, or it returns none"
            )
        raise InputError("there was nothing to test: no op of the model would run on the device")
    if before:
        account.causes += explain.changed_code(before.analysis.provenance, analysis.provenance)
        account.causes += explain.changed_modules(before, capture, exporter.missed)
    return _keep(session, spec, folder, parts, analysis, capture, account)


def load_model(
    session: Session, spec: ModelSpec, folder: str, target: Target, account: BuildState
) -> tuple[ModelWorker, Capture, dict[str, str]]:
    """After `session.servers.start`. Also gives the digests of the files that --depends names."""
    store, options = session.store, spec.options
    declared = declare(options.depends, account.read, store, folder)
    module_parts = toolchain.key_parts(bool(spec.ir), store)
    module_parts |= {"backward": str(options.backward), "depends": key_of(declared)}
    exporting = choice.choose(spec, target)
    module_parts |= choice.module_parts(exporting, spec, target, store)
    exporters = {"tt": "ttchop.frontends.tt.worker", "torch-xla": "ttchop.frontends.worker.trace.lazy"}
    request = Load(
        spec=replace(spec, options=options.shaping("export")),
        folder=folder,
        parts=module_parts,
        numbers=target.info.compares_at(options.depth),
        exporter=exporters.get(exporting, ""),
        timeout=options.export_timeout,
        takes_ttir=target.info.takes_ttir,
    )
    worker, capture = session.servers.load(request, account, session.time_left)
    account.work.captured = True
    account.read.merge(capture.manifest)
    if capture.weightless and not target.info.tenstorrent_code:
        worker.close()
        raise InputError("--target cpu compares numbers, and a model on the meta device has none")
    for listing in {group.aten for group in capture.groups.values() if group.aten}:
        store.put_blob(listing)
    return worker, capture, declared


def _keep(
    session: Session,
    spec: ModelSpec,
    folder: str,
    parts: dict[str, str],
    analysis: Analysis,
    capture: Capture,
    account: BuildState,
) -> Analysis:
    """Store the result for the next build, if it can stand for one."""
    if edited := edited_meanwhile(account.read, session.store, folder):
        note = f"During the build, {'; '.join(edited[:3])}. This result is for what was read before."
        return replace(analysis, notes=(*analysis.notes, note))
    if account.reusable and account.complete and session.settings.use_cache:
        modules = msgspec.Raw(msgspec.msgpack.encode(explain.module_parts(capture)))
        exports = account.work.modules_exported + account.work.modules_reused
        made = build_cache.CachedBuild(
            parts,
            replace(account.read, stamps={}),
            analysis,
            modules,
            exports,
            len(analysis.tests),
            capture.imports,
        )
        build_cache.save(session.store, spec, made)
    return analysis


def _shrunk(
    finding: Finding,
    fault: findings.Observation,
    session: Session,
    worker: ModelWorker,
    tester: VerdictCache,
    seconds: float,
) -> Finding:
    # Wrong numbers need the module's real values, and each try of a hang would take the whole time limit.
    if not finding.fails or finding.op != WHOLE_GRAPH or finding.kind in ("mismatch", "timeout"):
        return finding
    session.listener.stage(f"shrinking the graph of {finding.modules[0]}")
    return replace(finding, shrunk=shrink(fault, worker, tester, session.store, seconds))


def _snippets(found: list[Finding], worker: ModelWorker) -> dict[str, Snippet]:
    sources = {origin.source: None for one in found for origin in one.origins[:_MOST_QUOTED] if origin.source}
    quoted: dict[str, Snippet] = {}
    with suppress(OutOfTimeError):
        quoted = worker.ask(Quote(tuple(sources)), dict[str, Snippet]) if sources else {}
    return quoted


def _provenance(capture: Capture, declared: dict[str, str], store: Store, folder: str) -> Provenance:
    large = {}
    for path in capture.large_files:
        with suppress(OSError):
            large[display(path, folder)] = content_digest(path, store)
    return replace(
        capture.provenance, files=dict(sorted((declared | capture.provenance.files | large).items()))
    )
