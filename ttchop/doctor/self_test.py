"""Builds two tiny models through the real command, from an empty store."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from ttchop.deps.installed import python_path
from ttchop.doctor import Check
from ttchop.outdir.layout import MODULES_FILE, PAGE_FILE, SUMMARY_FILE
from ttchop.records.depths import Evidence
from ttchop.records.options import Options, flag_of
from ttchop.records.targets import Machine, Target
from ttchop.workers.process import describe_exit, tail
from ttchop_cache import Store

_MODEL = """import torch
from torch import nn


class Last(nn.Module):
    def forward(self, x):
        return {last}


def load_model():
    return nn.Sequential(nn.Linear(32, 32, bias=False), Last())


def get_inputs():
    return torch.randn(32, 32)
"""
_LAST_LINE = 7  # the line of _MODEL that holds {last}
_REPORTS = (MODULES_FILE, SUMMARY_FILE, PAGE_FILE)
_REMEDY = "please report this, with the output of `ttchop doctor --self-test --json`"


class _StepError(Exception):
    """A step went wrong, so the later ones would say nothing."""


def self_test(target: Target, options: Options, machine: Machine, store: Store) -> Iterator[Check]:
    """Yields a check for each step of the self-test, up to the first that fails."""
    evidence = target.info.strongest_evidence(options.depth)
    with store.scratch() as folder:
        steps = _Steps(folder, evidence, _flags(target, options, machine), store)
        for name, step in (("build", steps.build), ("rebuild", steps.rebuild), ("finding", steps.finding)):
            try:
                yield Check(name, "ok", step())
            except _StepError as error:
                yield Check(name, "problem", str(error), _REMEDY)
                return


def _flags(target: Target, options: Options, machine: Machine) -> list[str]:
    """Returns the flags that give `build` the doctor's own options, each of which holds one string."""
    defaults = Options()
    given = {name: value for name, value in asdict(options).items() if value != getattr(defaults, name)}
    given |= {"target": target.name, "devices": ",".join(machine.devices)}
    return [f"{flag_of(name)}={value}" for name, value in given.items() if value]


class _Steps:
    """The self-test's steps, in one scratch folder. Each returns what it showed, or raises _StepError."""

    def __init__(self, folder: Path, evidence: Evidence, flags: list[str], store: Store) -> None:
        self._folder = folder
        self._flags = flags
        self._evidence = evidence  # that which a pass should have
        # Only compiled kernels are shared with the user's store, so nothing else is reused or left behind.
        kernels = os.path.expanduser(os.environ.get("TTCHOP_KERNEL_DIR", "")) or store.root / "kernels"
        self._environ = os.environ | {
            "TTCHOP_CACHE_DIR": str(folder / "store"),
            "TTCHOP_KERNEL_DIR": os.path.abspath(kernels),
            "TTCHOP_REMOTE_CACHE": "",
            "PYTHONPATH": os.pathsep.join(python_path()),
        }
        (folder / "sound.py").write_text(_MODEL.format(last="x + x"))
        (folder / "faulty.py").write_text(_MODEL.format(last="x.cummax(-1).values"))

    def build(self) -> str:
        """Checks that a sound model passes with the target's best evidence, and gets its reports."""
        run = self._build("sound")
        if not run["passed"] or run["evidence"] != self._evidence:
            said = "; ".join(finding["message"] for finding in run["findings"])
            raise _StepError(f"a sound model should give `{self._evidence}`, not: {said or run['evidence']}")
        if missing := [name for name in _REPORTS if not (self._folder / "sound" / name).is_file()]:
            raise _StepError(f"the build did not write {', '.join(missing)}")
        return f"a sound model passes: front end {run['toolchain']['front_end']}, evidence {self._evidence}"

    def rebuild(self) -> str:
        """Checks that a second build takes everything from the cache."""
        work = self._build("sound")["work"]
        if work["captured"] or work["modules_exported"] or work["ops_tested"]:
            raise _StepError(f"a build with no change did work again: {work}")
        return "with no change, nothing is done again"

    def finding(self) -> str:
        """Checks that an unsupported op is traced to its module and line."""
        run = self._build("faulty")
        if run["passed"]:
            return "this target takes cummax, so there was no failure to trace"
        place = (["1"], f"faulty.py:{_LAST_LINE}")
        for finding in run["findings"]:
            if (finding["modules"], finding["source"]) == place:
                return f"cummax is traced to its module and line: {finding['message']}"
        raise _StepError(f"cummax should fail at {place[1]}, but the findings are {run['findings']}")

    def _build(self, model: str) -> Any:
        """Runs `ttchop build --json` on one of the two models, and returns the parsed object."""
        command = [sys.executable, "-m", "ttchop", "build", f"{model}.py", f"--dir={model}", "--json"]
        done = subprocess.run(
            command + self._flags,
            cwd=self._folder,
            env=self._environ,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode not in (0, 1) or not done.stdout.startswith("{"):
            raise _StepError(
                f"`ttchop build` ended with {describe_exit(done.returncode)}\n{tail(done.stderr)}"
            )
        return json.loads(done.stdout)
