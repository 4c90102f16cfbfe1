"""Compares the states of small models directly, as a model's worker would, without a build or a trace.

`python -m tests.engine.states CASES.json` takes {name: model files}. For each file but a name's first, it
prints the reasons why an export of the first would be stale for it. Each model is loaded in a fork.
A call on the CPU while `torch.compiler.is_compiling()` is true stands in for the export.
"""

import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.worker.recorder import Recorder
from ttchop.frontends.worker.startup import load_exporter
from ttchop.records.export import Reads
from ttchop.records.packing import pack, unpack

RECORDER = Recorder(dict(os.environ), "/no/scratch", seccomp=False)
RECORDER.install()
load_exporter("ttchop.frontends.worker.trace.lazy")

# ruff: noqa: E402  These import torch, which must come after the recorder and the exporter.
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code.source import Sources
from ttchop.frontends.worker.code.tree import ModuleTree, collecting_code
from ttchop.frontends.worker.load.model_and_inputs import load_model_and_inputs
from ttchop.frontends.worker.load.user_file import load_function
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.reuse import freshness
from ttchop.frontends.worker.reuse.imports import IMPORTS
from ttchop.frontends.worker.reuse.toolchain import note_what_is_offered
from ttchop.frontends.worker.tensors.weightless import HostCopies


def in_fork(work, expected):
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writing, "wb") as answer:
                answer.write(pack(work()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        data = answer.read()
    os.waitpid(pid, 0)
    return unpack(data, expected)


def with_state(file, reads=None):
    """Returns dependencies with their state for a model's `block.suspect`. By default they are its own."""
    functions = [load_function(f"{file}::{name}") for name in ("load_model", "get_inputs")]
    loaded = load_model_and_inputs(*functions, None)
    sources, module = Sources(os.path.dirname(file), RECORDER.sources), loaded.model.block.suspect
    call = LiveCall("block.suspect", module, loaded.args, {}, [], ModuleTree(module), {}, HostCopies())

    def export():
        executed = {}
        RECORDER.restart()
        Torch.IS_COMPILING.set(True)
        with collecting_code(executed):
            module(*loaded.args)
        return freshness.reads_of(executed, sources, RECORDER.manifest(), (), ())

    reads = reads or in_fork(export, Reads)
    return replace(reads, state=freshness.state_of(reads, call, sources, "the same").labels)


def reasons(first, *others):
    stored = in_fork(partial(with_state, first), Reads)
    states = [in_fork(partial(with_state, other, stored), Reads).state for other in others]
    return [freshness.changed_state(stored, state) for state in states]


if __name__ == "__main__":
    note_what_is_offered()
    IMPORTS.follow(RECORDER)
    RECORDER.settle()
    cases = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: reasons(*files) for name, files in cases.items()}))
