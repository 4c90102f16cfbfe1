"""A folder of real models in which the real command runs. A module's tests share one, and so its store."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from ttchop.engine.caches import keys
from ttchop.own_code import code_digest
from ttchop.records.front_ends import IR_FILES, PYTORCH_FRONT_ENDS
from ttchop.records.options import ModelSpec
from ttchop.records.targets import TARGETS, Target
from ttchop_cache import Store

MODEL = """\
import torch
from torch import nn


class Suspect(nn.Module):
    def forward(self, x):
        return {expression}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(32, 32)
        self.{name} = Suspect()

    def forward(self, x):
        return self.{name}(self.stem(x))


def load_model():
    return Net()


def get_inputs():
    return torch.randn(1, 32, 32)
"""
GOOD = "x.abs()"
BAD = "x.cummax(-1).values"
ONE_AT_A_TIME = ("--jobs", "1")  # for a test that catches a build midway, however many cores there are
WITHOUT_RESIDENTS = {"TTCHOP_SERVER": "0"}  # the workers are then the command's own descendants
QUICK = ("--target", "mock", "--depth", "compile")


def read_until(stream, words):
    """Returns the lines up to and including the first that starts with `words`."""
    lines = []
    for line in stream:
        lines.append(line)
        if line.startswith(words):
            return "".join(lines)
    raise AssertionError("".join(lines))


def kill_with_descendants(pid):
    """Kills a process and all below it. They are stopped first, so that none sees another go."""
    root = psutil.Process(pid)
    root.suspend()
    processes = [root, *root.children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)


def note_code_digests(folder):
    """Makes a store that knows the digests of ttchop's code, which take a first build half a second."""
    steps = [["ttchop.engine"], keys.export_code(ModelSpec(ir=("a",)), IR_FILES)]
    steps += [keys.export_code(ModelSpec(), name) for name in PYTORCH_FRONT_ENDS]
    steps += [
        keys.verdict_code(Target(name=name, arch="", plugin=None, label="", parts={})) for name in TARGETS
    ]
    with Store(folder) as store:
        for step in steps:
            code_digest(step, store)


class Workspace:
    _own_store = ""

    def __init__(self, home):
        self.path = home / "work"
        self.path.mkdir()
        self._own_store = str(home / "store")
        self.env = os.environ | {"TTCHOP_CACHE_DIR": self._own_store}
        self.env.pop("TTCHOP_REMOTE_CACHE", None)

    def model(self, expression, file="model.py", name="suspect"):
        (self.path / file).write_text(MODEL.format(expression=expression, name=name))

    @contextmanager
    def started(self, *command, **options):
        """Yields a running command. If it outlasts the block, it is killed with all that it started."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.path, env=self.env, **pipes, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    kill_with_descendants(process.pid)

    def run(self, *command, code=0):
        """Returns what a command printed: `out`, `err` and `json()`. It must exit with `code`."""
        with self.started(*command) as process:
            out, err = process.communicate()
        assert process.returncode in (code if isinstance(code, tuple) else (code,)), out + err
        return SimpleNamespace(out=out, err=err, json=lambda: json.loads(out))

    def ttchop(self, *arguments, code=0):
        is_own = self.env.get("TTCHOP_CACHE_DIR") == self._own_store and "--cache-dir" not in arguments
        if arguments[:1] == ("build",) and is_own and not os.path.exists(self._own_store):
            note_code_digests(Path(self._own_store))
        return self.run(sys.executable, "-m", "ttchop", *arguments, code=code)
