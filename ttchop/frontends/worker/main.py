"""The worker module for PyTorch models: a worker captures its model once, then exports call after call."""

import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ttchop.deps.access_log import AccessLog
from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.messages import ModelServerSetup
from ttchop.workers.channel import Channel

if TYPE_CHECKING:
    from ttchop.frontends.worker.preload import Preloader

_recorder: Recorder
_scratch: Path
_own_modules: set[str]
_preloader: "Preloader | None"


def prepare(channel: Channel) -> None:
    """Starts recording dependencies, and imports torch and torch-xla."""
    global _recorder, _scratch, _own_modules, _preloader
    setup: ModelServerSetup = channel.receive(ModelServerSetup)
    _scratch = Path(setup.scratch)
    _recorder = Recorder(setup.environ, setup.scratch, AccessLog.open(setup.log))
    _recorder.install()  # first, as what torch reads while it loads counts too
    tempfile.tempdir = setup.scratch  # torch makes a folder on import, and removes it only at a normal exit
    importlib.import_module("ttchop.frontends.worker.model")
    from ttchop.frontends.worker.preload import Preloader

    tempfile.tempdir = None
    _own_modules = set(sys.modules)
    _recorder.follow_system_calls()
    _preloader = Preloader(_recorder) if setup.keep_warm else None


def extend(message: bytes) -> None:
    """Imports the libraries of the model's file that `message` names, ahead of its next build."""
    assert _preloader
    _preloader.extend(os.fsdecode(message))


def serve(channel: Channel) -> None:
    from ttchop.frontends.worker.model import TorchModel
    from ttchop.frontends.worker.serving import serve_requests

    _recorder.skip_log()
    if _preloader:
        channel.send(_preloader.check())
    serve_requests(
        channel,
        lambda request: TorchModel(request, _recorder, _scratch, _own_modules),
        _recorder.manifest,
    )
