"""Analyses a model whose result cannot be reused whole: captures it, walks it, and records what was found."""

import os
import platform
import socket
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from ttchop.deps.files import content_digest
from ttchop.deps.ownership import display
from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.results import findings
from ttchop.engine.results.graph_breaks import graph_breaks
from ttchop.engine.results.isolated import is_lowered_away
from ttchop.engine.results.memory_use import memory_use
from ttchop.engine.results.module_records import module_records
from ttchop.engine.results.notes import notes_of
from ttchop.engine.results.repro_command import command_for
from ttchop.engine.results.sharding import collectives, with_replicated
from ttchop.engine.results.untested import untested_calls
from ttchop.engine.walk.loading import CapturedModel, captured_model
from ttchop.engine.walk.passes import Passes
from ttchop.engine.walk.shrink import can_shrink, shardings_at, shrink
from ttchop.errors import InputError
from ttchop.frontends import toolchain
from ttchop.frontends.choice import front_end_named
from ttchop.records.capture import Capture
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.options import ModelSpec
from ttchop.records.run import NO_EVIDENCE, Analysis, Provenance, Toolchain, Unfinished
from ttchop.records.verdict import Test
from ttchop.targets.backend import backend_of
from ttchop_cache.digests import Key

_MOST_QUOTED = 20  # of a finding's origins


def analyse(build: ModelBuild, before: bytes | None) -> tuple[Analysis, Capture, list[int]]:
    """Returns the model's analysis, its capture, and the calls whose key had no stored export.

    `before` is what `explain.module_digests` gave for the model's last build, if it has had one.
    """
    session, spec, state = build.session, build.spec, build.state
    options = spec.options
    _toolchain(build)  # a missing package is named before anything starts
    session.listener.stage("loading the model")
    session.servers.start(spec, front_end_named(build.front_end).exporter)
    passes = Passes(build)  # the plugin loads while torch does
    with captured_model(build) as model:
        if model.build is not build:
            build, options, passes = model.build, model.build.spec.options, Passes(model.build)
        missed_ahead = passes.test_edited(model, before) if before else []
        visits, verdicts, quoted = passes.run(model)
        tests = dict(verdicts.tests)  # before shrinking adds its tries
        observations = findings.observations_of(visits)
        found = []
        for finding, first in findings.merge(findings.unexplained(observations), options, bool(spec.ir)):
            if sharding := model.capture.sharding:
                finding = replace(
                    finding, shardings=shardings_at(first, sharding.axes, model.worker, session.store)
                )
            if can_shrink(finding, first):
                session.listener.stage(f"shrinking the graph of {finding.modules[0]}")
                if key := shrink(first, model.worker, verdicts, session.store, options.shrink_budget):
                    finding, tests[key] = replace(finding, shrunk=key), verdicts.tests[key]
            if finding.info.only_alone:
                finding = replace(finding, lowered_away=is_lowered_away(finding, visits, session.store))
            found.append(finding)

    sources = (origin.source for one in found for origin in one.origins[:_MOST_QUOTED])
    snippets = {source: quoted[source] for source in sources if source and source in quoted}
    capture = model.capture
    modules, units = module_records(capture, visits, observations, options)
    analysis = Analysis(
        model_class=capture.nodes[0].class_name,
        model=_model_name(spec),
        command=command_for(spec),
        analysed_at=datetime.now().astimezone().isoformat(),
        hostname=socket.gethostname(),
        system=_system(),
        options=options,
        toolchain=_toolchain(build),
        provenance=_provenance(build, model),
        modules=modules,
        units=units,
        tests=tests,
        findings=tuple(found),
        untested=untested_calls(visits),
        graph_breaks=graph_breaks(visits),
        sharding=capture.sharding and with_replicated(capture.sharding, visits),
        snippets=snippets,
        seconds=dict(state.seconds),
        notes=(
            *backend_of(build.target.info).notes(build.target),
            *notes_of(build, capture, visits),
            *FRONT_ENDS[build.front_end].notes,
        ),
        weightless=capture.weightless,
        vetted=state.vetted,
        complete=state.complete,
        unfinished=_unfinished(build, verdicts, tests),
    )
    analysis = replace(
        analysis,
        memory_use=memory_use(analysis, visits, session.store),
        collectives=collectives(analysis, session.store),
    )
    shows_some = analysis.tested or (analysis.evidence and analysis.modules[0].note == NO_EVIDENCE)
    if analysis.complete and not shows_some and not found:
        if tests and not build.target.info.tenstorrent_code:
            raise InputError(
                "there was nothing to compare: the model's results are random, or it returns none"
            )
        why = "".join(f"\n  {one.torch_op} at {one.source}: {one.reason}" for one in analysis.untested[:5])
        raise InputError(f"there was nothing to test: no op of the model would run on the device{why}")
    return analysis, capture, [*model.exports.missed, *missed_ahead]


def _model_name(spec: ModelSpec) -> str:
    """Returns what names a model without this machine's folders."""
    if spec.model and spec.hub_model and not os.path.isabs(spec.hub_model):
        return spec.model
    return ", ".join(map(os.path.basename, [spec.model] if spec.model else spec.ir))


def _system() -> str:
    """Returns the operating system, its kernel and the processor's kind."""
    name = platform.system()
    with suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"{name}, kernel {platform.release()}, {platform.machine()}"


def _toolchain(build: ModelBuild) -> Toolchain:
    """Returns what exports and judges. Raises ToolError if a package is missing."""
    target = build.target
    exporting = toolchain.versions(bool(build.spec.ir)) | front_end_named(build.front_end).parts(
        build.session.store
    )
    return Toolchain(
        front_end=build.front_end,
        target=target.name,
        arch=target.arch,
        plugin=target.label,
        parts=exporting | {"python": platform.python_version()} | target.parts,
        stands_for=target.stands_for,
    )


def _unfinished(build: ModelBuild, verdicts: VerdictCache, tests: dict[Key, Test]) -> Unfinished | None:
    """Returns how far the build got, or None if it got to its end. `tests` are those of the walk."""
    if build.state.complete and not verdicts.left:
        return None
    stopped = Unfinished(build.session.interrupted, len(tests.keys() - verdicts.left), len(verdicts.left))
    if costs := verdicts.sim_budget.left_over.values():
        return replace(stopped, sim_seconds=round(sum(costs), 1), longest_sim_seconds=round(max(costs), 1))
    return stopped


def _provenance(build: ModelBuild, model: CapturedModel) -> Provenance:
    """Completes the capture's provenance with the declared files, and with the large ones.

    The worker leaves large files out, as only the store remembers their digests.
    """
    files = model.declared | model.capture.provenance.files
    for path in model.capture.large_files:
        with suppress(OSError):
            files[display(path, build.spec.folder)] = content_digest(path, build.session.store)
    return replace(model.capture.provenance, files=dict(sorted(files.items())))
