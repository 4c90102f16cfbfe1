"""The worker module for PyTorch models: a worker captures its model once, then exports call after call."""

import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.deps.access_log import AccessLog
from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.messages import ImportAhead, ModelServerSetup, ModelWorkerSetup
from ttchop.frontends.worker.startup import load_exporter
from ttchop.records.manifest import Manifest
from ttchop.records.packing import unpack
from ttchop.workers.channel import Channel

if TYPE_CHECKING:
    from ttchop.frontends.worker.load.preload import Preloader

_recorder: Recorder
_own_modules: set[str]
_preloader: "Preloader"


def prepare(channel: Channel) -> None:
    """Starts recording dependencies, and imports torch, torch-xla and the front end that it is sent."""
    global _recorder, _own_modules, _preloader
    setup: ModelServerSetup = channel.receive(ModelServerSetup)
    _recorder = Recorder(setup.environ, os.getcwd(), setup.seccomp)
    _recorder.install()  # first, as what torch reads while it loads counts too
    tempfile.tempdir = os.getcwd()  # torch makes a folder on import, and removes it only at a normal exit
    exporter = load_exporter(setup.exporter)
    from ttchop.frontends.worker.load.preload import Preloader
    from ttchop.frontends.worker.load.tt_helpers import offer_tt_helpers
    from ttchop.frontends.worker.reuse.imports import IMPORTS
    from ttchop.frontends.worker.reuse.settings import settings_state
    from ttchop.frontends.worker.reuse.toolchain import note_what_is_offered
    from ttchop.ir.worker import mlir

    # These fill caches, which each export would otherwise fill anew.
    exporter.warm_up()
    mlir.context()
    settings_state()
    tempfile.tempdir = None
    note_what_is_offered()
    offer_tt_helpers()
    IMPORTS.follow(_recorder)
    _own_modules = set(sys.modules)
    _recorder.follow_system_calls()
    _recorder.settle()
    _preloader = Preloader(_recorder)


def dependencies() -> Manifest:
    """Returns what the imports read. The working folder is in an extension's name, and else ours."""
    return replace(_recorder.manifest(), cwd=None)


def extend(message: bytes) -> None:
    """Imports a model's libraries ahead of its builds. Raises if no worker may start from the result."""
    request = unpack(message, ImportAhead)
    _recorder.go_on_in_fork(request.environ, request.scratch, AccessLog.create())
    _preloader.import_ahead(request.file, request.statements)
    _recorder.settle()


def serve(channel: Channel) -> None:
    from ttchop.frontends.worker.load.workarounds import compare_last_workaround
    from ttchop.frontends.worker.model import TorchModel
    from ttchop.frontends.worker.serving import serve_requests

    setup: ModelWorkerSetup = channel.receive(ModelWorkerSetup)
    _recorder.go_on_in_fork(setup.environ, setup.scratch, AccessLog.open(setup.log))
    # What a library read unseen as it was imported ahead would outlast an edit.
    ahead = None if _recorder.is_blind else setup.file
    channel.send(_preloader.other_imports_wanted(ahead) if ahead else None)
    serve_requests(
        channel,
        lambda request: TorchModel(request, _recorder, Path(setup.scratch), _own_modules, channel.send),
        _recorder.manifest,
        compare_last_workaround,
    )
