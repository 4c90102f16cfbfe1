"""Loads a model in a worker, ready to be exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from ttchop.deps.declared import declare
from ttchop.engine.caches import keys
from ttchop.engine.caches.export_cache import ExportCache
from ttchop.engine.context.loaded_model import LoadedModel
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.context.model_settings import with_settings
from ttchop.errors import InputError
from ttchop.frontends.choice import front_end_named
from ttchop.frontends.messages import Load
from ttchop.records.capture import Capture
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.targets.machine_choice import sharding_request


@dataclass(frozen=True)
class CapturedModel:
    """A model whose forward pass has been captured, with the worker that still holds it."""

    build: ModelBuild  # with the compile options and the variables that the model sets
    worker: LoadedModel
    capture: Capture
    exports: ExportCache
    declared: dict[str, str]  # the digests of the files that --depends names


@contextmanager
def captured_model(build: ModelBuild) -> Iterator[CapturedModel]:
    """Loads and captures the model, and ends its worker after the block."""
    session, spec, target, state = build.session, build.spec, build.target, build.state
    options = spec.options
    declared = declare(options.depends, state.read, session.store, spec.folder)
    request = Load(
        spec=replace(spec, options=options.shaping("export")),
        folder=spec.folder,
        parts=keys.module_parts(spec, target, build.front_end, declared, session.store),
        numbers=target.info.compares_at(options.depth),
        exporter=front_end_named(build.front_end).exporter,
        as_on_a_card=FRONT_ENDS[build.front_end].as_on_a_card,
        timeout=options.export_timeout,
        takes_ttir=target.info.takes_ttir,
        sharding=sharding_request(options),
    )
    worker = LoadedModel(build, request)
    capture = worker.capture
    told_all = False
    try:
        state.log.captured = True
        state.read.merge(capture.manifest)
        state.vetted = capture.vetted
        if capture.weightless and not target.info.tenstorrent_code:
            raise InputError(
                f"--target {target.name} compares numbers, and a model on the meta device has none"
            )
        for aten_calls in {group.aten for group in capture.groups.values() if group.aten}:
            session.store.put_blob(aten_calls)
        build = with_settings(build, capture.settings)
        with session.testing(build.target):
            yield CapturedModel(build, worker, capture, ExportCache(build, worker, capture), declared)
        told_all = state.reusable
    finally:
        worker.close(told_all)
