"""The original's method for one op: a new process that opens the mock card, compiles, and may run.

    python one_op.py FILE.json

The file holds a program, its text, the depth, and the folder of compiled kernels.
"""

import os
import sys
from pathlib import Path

import msgspec

from ttchop.ir.worker.input_values import zeros
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job
from ttchop.records.targets import Target
from ttchop.targets import environment
from ttchop.targets.pjrt.worker import client, plugin

job, target, kernels = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=tuple[Job, Target, str])
os.environ.update(environment.before_loading(target, Path(kernels)), JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
plugin.load(target, Path(kernels))
device = client.open_device()
executable = device.compile(job.text, {})
if DEPTHS[job.depth].runs:
    device.run(executable, zeros(job.program.inputs), fetch=False)
os._exit(0)
