"""A folder of real models in which the real command runs. A module's tests share one, and so its store."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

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
QUICK = ("--target", "mock", "--depth", "compile")


class Workspace:
    def __init__(self, home):
        self.path = home / "work"
        self.path.mkdir()
        self.env = os.environ | {
            "TTCHOP_CACHE_DIR": str(home / "store"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.env.pop("TTCHOP_REMOTE_CACHE", None)

    def model(self, expression, file="model.py", name="suspect"):
        (self.path / file).write_text(MODEL.format(expression=expression, name=name))

    def run(self, *command, code=0):
        """What a command printed: `out`, `err` and `json()`. It must exit with `code`."""
        done = subprocess.run(command, cwd=self.path, env=self.env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return SimpleNamespace(out=done.stdout, err=done.stderr, json=lambda: json.loads(done.stdout))

    def ttchop(self, *arguments, code=0):
        return self.run(sys.executable, "-m", "ttchop", *arguments, code=code)
