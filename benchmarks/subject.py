"""A model in a folder of its own, and the timed commands that work on it."""

import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from ttchop.frontends.toolchain import worker_environment
from ttchop.records.depths import Depth
from ttchop.records.job import Job
from ttchop.records.options import Options
from ttchop.records.run import Analysis
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.codec import decode_run
from ttchop.targets.resolve import resolve
from ttchop_cache import Store

HERE = Path(__file__).parent
TTCHOP = [str(Path(sys.executable).with_name("ttchop"))]
SAMPLED_OPS = 2
# An example model, followed by the one module that the benchmark edits.
_WRAPPER = """
_load, _inputs = load_model, get_inputs


class Head(torch.nn.Module):
    def forward(self, x):
        return x * {scale}


class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = _load(), Head()

    def forward(self, inputs):
        result = self.body(**inputs)
        return self.head(result if isinstance(result, torch.Tensor) else result[0])


def load_model():
    return Whole()


def get_inputs():
    inputs = _inputs()
    return (inputs if isinstance(inputs, dict) else {{"x": inputs}},)
"""


class Timed(NamedTuple):
    seconds: float
    output: str
    peak_bytes: int = 0

    @property
    def result(self) -> Any:
        return json.loads(self.output)


def timed(command: list[str], cwd: Path, env: dict[str, str] | None = None, memory: bool = False) -> Timed:
    """Watching the memory slows the command, so such a run's time is not used."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=output, stderr=errors)
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(one.memory_full_info().pss for one in [root, *root.children(True)]))
            time.sleep(0.1)
        code, seconds = process.wait(), time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if code:
            raise SystemExit(f"{' '.join(command)} exited with {code}:\n{errors.read()[-3000:]}")
        return Timed(seconds, output.read(), peak)


def checked(done: Timed, expected: tuple[bool, int, int]) -> float:
    """A time counts only if the build did the work that its case is about."""
    work = tuple(done.result["work"][name] for name in ("captured", "modules_exported", "ops_tested"))
    if work != expected:
        raise SystemExit(f"the build did {work}, not {expected}: {done.result['explain']}")
    return done.seconds


class Subject:
    def __init__(self, folder: Path, source: str, front_end: str = "torch-xla") -> None:
        folder.mkdir()
        self.folder = folder
        self.store = folder / "store"
        self._source = source
        self._front_end = front_end
        self._scales = itertools.count(2)
        self.edit()

    def edit(self) -> None:
        """Give one module an op that no build has seen."""
        (self.folder / "model.py").write_text(self._source + _WRAPPER.format(scale=next(self._scales)))

    def floor(self, *flags: str) -> Timed:
        return timed(
            [sys.executable, str(HERE / "floor.py"), "model.py", *flags], self.folder, worker_environment()
        )

    def build(
        self, depth: Depth = "compile", memory: bool = False, environ: dict[str, str] | None = None
    ) -> Timed:
        return timed([*TTCHOP, "build", *self._flags(depth)], self.folder, environ, memory)

    def cold(
        self, depth: Depth = "compile", memory: bool = False, environ: dict[str, str] | None = None
    ) -> Timed:
        """From an empty store and no output folder. Only compiled kernels are kept."""
        for name in ("store", "out"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.build(depth, memory, environ)

    def analysis(self) -> Analysis:
        found = decode_run((self.folder / "out/run.json").read_bytes(), "the run").models[0].analysis
        assert found
        return found

    def plugin_seconds(self) -> float:
        """Inside the plugin's calls to compile and run. Loading it and opening the card do not count."""
        return sum(sum(test.verdict.seconds.values()) for test in self.analysis().tests.values())

    def originals_method(self, depth: Depth, exporting: float, chance: random.Random) -> float:
        """After a build at this depth: one export, and a process for each op, of which some are sampled."""
        tests = [test for test in self.analysis().tests.values() if test.program.op != WHOLE_GRAPH]
        with Store(self.store) as store:
            target = resolve(Options(target="mock"), store)
            kernels = next(
                Path(os.environ["TTCHOP_KERNEL_DIR"]).glob(f"mock-*-{target.parts['plugin'][:16]}")
            )
            times = []
            for test in chance.sample([test for test in tests if not test.verdict.kind], SAMPLED_OPS):
                text = (store.get_blob(test.program.text) or b"").decode()
                job = Job(program=test.program, text=text, depth=depth, timeout=0)
                with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                    Path(scratch, "job").write_bytes(msgspec.json.encode((job, target, str(kernels))))
                    command = [sys.executable, str(HERE / "one_op.py"), "job"]
                    times.append(timed(command, Path(scratch), os.environ | {"TMPDIR": scratch}).seconds)
        return exporting + statistics.mean(times) * len(tests)

    def after_edit(self, depth: Depth) -> tuple[float, Timed]:
        """Edits the model and builds it with residents. Also gives the time to that module's verdict."""
        self.edit()
        command, started, first = [*TTCHOP, "build", *self._flags(depth)], time.perf_counter(), None
        with (
            tempfile.TemporaryFile("w+") as output,
            subprocess.Popen(
                command, cwd=self.folder, env=with_residents(), stdout=output, stderr=subprocess.PIPE
            ) as process,
        ):
            for line in process.stderr:
                if line.startswith(b"edited head, alone: passed"):
                    first = time.perf_counter() - started
            code, seconds = process.wait(), time.perf_counter() - started
            if code or first is None:
                raise SystemExit(f"{' '.join(command)} exited with {code}, and told the edit after {first} s")
            output.seek(0)
            return first, Timed(seconds, output.read())

    def _flags(self, depth: Depth) -> list[str]:
        choices = ["--target=mock", f"--front-end={self._front_end}", f"--depth={depth}"]
        return ["model.py", *choices, "--dir=out", "--cache-dir=store", "--json"]


def with_residents() -> dict[str, str]:
    return os.environ | {"TTCHOP_SERVER": "1"}
