"""A model in a folder of its own, and the timed commands that work on it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from ttchop.frontends.toolchain import worker_environment
from ttchop.records.depths import Depth

ROOT = Path(__file__).parents[1]
TTCHOP = [str(Path(sys.executable).with_name("ttchop"))]


class BenchmarkError(Exception):
    """A command failed or did other work than its case is about, so its time does not count."""


class Timed(NamedTuple):
    """What a command took and printed."""

    seconds: float
    output: str
    progress: list[tuple[float, str]]  # each line of its stderr, after the seconds until it came
    peak_bytes: int

    @property
    def result(self) -> Any:
        return json.loads(self.output)


def timed(
    command: list[str],
    cwd: Path,
    env: dict[str, str] | None = None,
    memory: bool = False,
    codes: tuple[int, ...] = (0,),
) -> Timed:
    """Runs a command, which must exit with one of `codes`. `memory` samples its PSS, which slows it."""
    progress: list[tuple[float, str]] = []

    def read(lines: IO[str]) -> None:
        for line in lines:
            progress.append((time.perf_counter() - started, line))

    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        with subprocess.Popen(
            command, cwd=cwd, env=env, stdout=output, stderr=subprocess.PIPE, text=True
        ) as run:
            (reader := threading.Thread(target=read, args=[run.stderr])).start()
            while memory and run.poll() is None:
                with suppress(psutil.Error):
                    root = psutil.Process(run.pid)
                    peak = max(peak, sum(one.memory_full_info().pss for one in [root, *root.children(True)]))
                time.sleep(0.1)
            code, seconds = run.wait(), time.perf_counter() - started
            reader.join()
        output.seek(0)
        if code not in codes:
            said = "".join(line for _, line in progress) + output.read()
            raise BenchmarkError(f"{' '.join(command)} exited with {code}:\n{said[-3000:]}")
        return Timed(seconds, output.read(), progress, peak)


class Subject:
    """A model's file with its store and its output folder."""

    def __init__(self, folder: Path, source: str, front_end: str = "auto") -> None:
        folder.mkdir()
        self.folder, self.file, self.store = folder, folder / "model.py", folder / "store"
        self._front_end = front_end
        self.file.write_text(source)

    def script(self, name: str, *flags: str) -> Timed:
        """Runs a script of the benchmarks on the model, in an environment in which torch-xla loads."""
        command = [sys.executable, str(ROOT / "benchmarks" / name), "model.py", *flags]
        return timed(command, self.folder, worker_environment())

    def build(self, depth: Depth, environ: dict[str, str] | None = None, memory: bool = False) -> Timed:
        choices = ["--target=mock", f"--front-end={self._front_end}", f"--depth={depth}"]
        command = [*TTCHOP, "build", "model.py", *choices, "--dir=out", "--cache-dir=store", "--json"]
        return timed(command, self.folder, environ, memory)

    def cold(self, depth: Depth, environ: dict[str, str] | None = None, memory: bool = False) -> Timed:
        self.forget()
        return self.build(depth, environ, memory)

    def forget(self) -> None:
        """Removes the store and the output folder. Compiled kernels are kept."""
        for name in ("store", "out"):
            shutil.rmtree(self.folder / name, ignore_errors=True)


def with_residents() -> dict[str, str]:
    return os.environ | {"TTCHOP_SERVER": "1"}


def stop_residents() -> None:
    timed([*TTCHOP, "server", "stop"], ROOT)


@contextmanager
def workspace() -> Iterator[Path]:
    """Yields a temporary folder. Meanwhile builds use no shared cache, and only residents of their own."""
    os.environ.setdefault("TTCHOP_KERNEL_DIR", str(ROOT / ".pytest_cache/kernels"))
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(TTCHOP_REMOTE_CACHE="", TTCHOP_SERVER="0", TTCHOP_SERVER_DIR=work)
        try:
            yield Path(work)
        finally:
            stop_residents()
