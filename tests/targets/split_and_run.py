"""Split a program and test its parts, with whichever jaxlib is first on the path. Prints JSON."""

import contextlib
import json
import sys

import jaxlib.version

from ttchop.config.store import open_store
from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.pools.pool import open_pool
from ttchop.records.job import Job, Tolerance
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets.resolve import resolve

blobs = {}
graph = Splitter(read_graphs(mlir.parse(sys.stdin.buffer.read()))["main"], blobs).split(lambda op: 0)
found = {"jaxlib": jaxlib.version.__version__, "ops": [op.program.op for op in graph.ops]}
with open_store(remote="") as store:
    for name in ("mock", "cpu"):
        target = resolve(Options(target=name), store)
        found["keyed"] = target.parts["jaxlib"]
        with contextlib.closing(open_pool(target, Machine(jobs=1), store, runs=True)) as pool:
            found[name] = []
            for program in [*(op.program for op in graph.ops), graph.program]:
                text, tolerance = blobs[program.text].decode(), Tolerance(0.99, None)
                job = Job(program=program, text=text, depth="run", timeout=300, tolerance=tolerance)
                verdict = pool.submit(job).result().verdict
                found[name].append(verdict.kind or verdict.stage)
print(json.dumps(found))
