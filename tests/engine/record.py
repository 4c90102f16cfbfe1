"""Records what the real worker says of a few models, so that tests of the engine need no torch.

After a change to the records or to the exports, write them again with `python -m tests.engine.record`.
"""

import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ttchop.config.specs import model_spec, with_options
from ttchop.engine.context.model_build import start_build
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.engine.walk.loading import captured_model
from ttchop.frontends.messages import Exported
from ttchop.records.capture import Capture, Group
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import Store

FOLDER = Path(__file__).with_name("recorded")
MODELS = ("tree", "fallback", "untraceable")


class Recorded(msgspec.Struct):
    """A capture with the export of each call. A key is the path of its first call, and nothing was read."""

    capture: Capture
    exports: dict[str, Exported]
    texts: dict[str, str]  # the programs, by digest


def load(name):
    return msgspec.json.decode((FOLDER / f"{name}.json").read_bytes(), type=Recorded)


def record(session, name):
    spec = model_spec(f"{FOLDER}/models.py::{name}")
    spec = replace(spec, options=with_options(spec.options, {"target": "mock", "front_end": "torch-xla"}))
    with captured_model(start_build(session, spec, BuildState())) as model:
        real = model.capture
        keys = {call.key: call.path for call in reversed(real.calls)}
        exports = {keys[call.key]: model.exports.export(index) for index, call in enumerate(real.calls)}
    capture = Capture(
        nodes=real.nodes,
        calls=tuple(replace(call, key=keys[call.key]) for call in real.calls),
        groups={keys[key]: Group({}, group.signature) for key, group in real.groups.items()},
        manifest=Manifest(),
    )
    for key, one in exports.items():
        export = replace(one.export, log=None, reads=Reads(manifest=Manifest()))
        exports[key] = Exported(export, sources=one.sources)
    blobs = [blob for one in exports.values() for blob in one.export.blobs()]
    return Recorded(capture, exports, {blob: session.store.get_blob(blob).decode() for blob in blobs})


def record_all(folder):
    with Store(folder) as store, Session(store) as session:
        return {name: record(session, name) for name in MODELS}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, recorded in record_all(scratch).items():
            (FOLDER / f"{name}.json").write_bytes(msgspec.json.encode(recorded) + b"\n")
