"""The worker module for PyTorch models: a worker captures its model once, then exports call after call."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

import msgspec

from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.messages import ModelServerSetup, Preload
from ttchop.workers.channel import Channel

_recorder: Recorder
_scratch: Path
_own_modules: set[str]


def prepare(channel: Channel) -> None:
    """Starts recording dependencies, and imports torch and torch-xla."""
    global _recorder, _scratch, _own_modules
    setup: ModelServerSetup = channel.receive(ModelServerSetup)
    _scratch = Path(setup.scratch)
    _recorder = Recorder(setup.environ, setup.scratch)
    _recorder.install()  # first, as what torch reads while it loads counts too
    tempfile.tempdir = setup.scratch  # torch makes a folder on import, and removes it only at a normal exit
    importlib.import_module("ttchop.frontends.worker.model")
    tempfile.tempdir = None
    _own_modules = set(sys.modules)


def extend(message: bytes) -> None:
    """Imports a model's libraries ahead of its next build, for `watch`."""
    preload = msgspec.msgpack.decode(message, type=Preload)
    before = list(sys.path)
    sys.path[:0] = preload.folders
    for name in preload.libraries:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    sys.path[:] = before
    if any(os.path.dirname(path) in preload.folders for path in _recorder.sources):
        raise ImportError("a library imported one of the model's files, so it cannot be kept warm")


def serve(channel: Channel) -> None:
    from ttchop.frontends.worker.model import TorchModel
    from ttchop.frontends.worker.serving import serve_requests

    serve_requests(
        channel,
        lambda request: TorchModel(request, _recorder, _scratch, _own_modules),
        _recorder.manifest,
    )
