"""Runs a script under the recorder, as a model's worker would, and writes the manifest to a file."""

import os
import sys
from pathlib import Path

from ttchop.deps.worker.recorder import Recorder
from ttchop.records.packing import pack

script, output = sys.argv[1:]
recorder = Recorder(dict(os.environ), "/no/scratch")
code = compile(Path(script).read_text(), script, "exec")
sys.path.insert(0, os.getcwd())
recorder.install()
recorder.follow_system_calls()
exec(code, {"__name__": "script", "recorder": recorder})
result = pack((recorder.manifest(), recorder.notes))
Path(output).write_bytes(result)
