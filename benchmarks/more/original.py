"""A cold build against the original ttchop's method: one process for the export, and one for each op."""

import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import msgspec

from benchmarks.subject import Subject, timed
from benchmarks.table import Samples
from ttchop.records.depths import Depth
from ttchop.records.job import Job
from ttchop.records.options import Options
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.runs.codec import decode_run
from ttchop.targets.resolve import resolve
from ttchop_cache import Store

SAMPLED_OPS = 2


def measure_original(subject: Subject, rounds: int) -> Samples:
    """Returns the samples of each row."""
    found, chance = defaultdict(list), random.Random(0)
    subject.cold("run")  # it compiles the kernels, which both sides then find
    for _ in range(rounds):
        exporting = subject.script("more/floor.py", "--export").seconds
        for depth in ("compile", "run"):
            cold = subject.cold(depth).seconds
            original = exporting + _seconds_of_ops(subject, depth, chance)
            found[f"Original's method ÷ cold build, `{depth}`"].append(original / cold)
    return found


def _seconds_of_ops(subject: Subject, depth: Depth, chance: random.Random) -> float:
    """Returns the time of a process for each op of the last build, estimated from a sample."""
    analysis = decode_run((subject.folder / "out/run.json").read_bytes(), "the run").models[0].analysis
    tests = [test for test in analysis.tests.values() if test.program.op != WHOLE_GRAPH]
    with Store(subject.store) as store:
        target = resolve(Options(target="mock"), store)
        kernels = next(Path(os.environ["TTCHOP_KERNEL_DIR"]).glob(f"mock-*-{target.parts['plugin'][:16]}"))
        times = []
        for test in chance.sample([test for test in tests if not test.verdict.kind], SAMPLED_OPS):
            text = store.get_blob(test.program.text).decode()
            job = Job(program=test.program, text=text, depth=depth, timeout=0)
            with tempfile.TemporaryDirectory(dir=subject.folder) as scratch:
                Path(scratch, "job").write_bytes(msgspec.json.encode((job, target, str(kernels))))
                command = [sys.executable, str(Path(__file__).with_name("one_op.py")), "job"]
                times.append(timed(command, Path(scratch), os.environ | {"TMPDIR": scratch}).seconds)
    return statistics.mean(times) * len(tests)
