"""What one op costs on a Ray cluster, in CPU time, so that other load on the machine matters little.

    python -m benchmarks.op_costs [MODEL.py]

The model's distinct ops go through the verdict cache to one mock card, on the tests' loopback cluster.
The start of the toolchain has a column of its own.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from msgspec.structs import replace

from tests.cluster.lab import Lab
from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Settings
from ttchop.engine.context.state import BuildState
from ttchop.records.depths import Depth
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.records.verdict import WHOLE_GRAPH, Program
from ttchop.runs.history import open_run
from ttchop.targets.resolve import resolve
from ttchop.targets.runner import CANARY
from ttchop_cache import Store

BERT = Path(__file__).parents[1] / "examples" / "bert.py"


def cpu_seconds(root: psutil.Process) -> float:
    """Of a process and all below it, living or ended."""
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def build(model: Path, home: Path) -> float:
    """The CPU time of a build at depth compile."""
    flags = ["--target", "mock", "--depth", "compile", "--cache-dir", home / "store", "--dir", home / "out"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([sys.executable, "-m", "ttchop", "build", model, *flags], capture_output=True)
    if done.returncode > 1:
        sys.exit(done.stderr.decode())
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure(name: str, ops: list[Program], depth: Depth, recheck: bool, store: Store, lab: Lab) -> None:
    def spent() -> tuple[float, float]:
        node = cpu_seconds(psutil.Process(lab.nodes["one"].pid))
        return node, cpu_seconds(psutil.Process()) - node

    options = Options(target="mock", depth=depth)
    with Session(store, Settings(recheck=recheck, machine=Machine(ray=lab.address))) as session:
        cache = VerdictCache(session, resolve(options, store), options, BuildState())
        first = replace(CANARY.program, text=store.put_blob(CANARY.text.encode()))
        start = spent()
        cache.verdict(cache.ask(first, depth))
        size = store.stats().size
        before = spent()
        verdicts = [cache.verdict(key) for key in [cache.ask(op, depth) for op in ops]]
        after = spent()
        node, here = ((end - begin) * 1000 / len(ops) for begin, end in zip(before, after, strict=True))
        print(
            f"{name:<24}{node:>10.1f}{here:>10.1f}{(store.stats().size - size) / len(ops) / 1000:>10.1f}"
            f"{sum(bool(one and one.kind) for one in verdicts):>10}{before[0] - start[0]:>10.1f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, default=BERT)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab()) as lab:
        home = Path(folder)
        print(f"build at depth compile: {build(model, home):.1f} s, unchanged {build(model, home):.2f} s")
        os.environ.update(lab.variables)
        lab.start("one", cards=1, TTCHOP_KERNEL_DIR=str(home / "kernels"))
        with Store(home / "store") as built, Store(home / "empty") as store:
            analysis = open_run("latest", built).run.models[0].analysis
            assert analysis
            ops = list({test.program for test in analysis.tests.values() if test.program.op != WHOLE_GRAPH})
            ops.sort(key=repr)
            for op in ops:
                store.put_blob(built.get_blob(op.text) or b"")
            uses = sum(len(op.lines) for graph in analysis.units[0].graphs for op in graph.ops)
            print(f"{uses} ops, {len(ops)} distinct; load average {os.getloadavg()[0]:.1f}", flush=True)
            heads = ("node ms", "build ms", "store kB", "not ok", "start s")
            print(f"{'per op':<24}", *(f"{head:>10}" for head in heads), sep="")
            measure("compile", ops, "compile", False, store, lab)
            measure("run, kernels to build", ops, "run", False, store, lab)
            measure("run, kernels built", ops, "run", True, store, lab)
            measure("stored verdict", ops, "run", False, store, lab)


if __name__ == "__main__":
    main()
