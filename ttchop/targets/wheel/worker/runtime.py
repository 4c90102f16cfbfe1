"""The process that holds the `ttnn` wheel and its device, as the worker sees it."""

import json
import subprocess
from collections.abc import Iterator, Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ttchop.ir.translate.calls import changed_by
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.translate.graph import SEMAPHORE, Call, Value
from ttchop.ir.translate.script import Script
from ttchop.ir.translate.settings import dtype_of
from ttchop.ir.worker.input_values import Array
from ttchop.records.machines import ONE_CHIP, mesh_text
from ttchop.targets.wheel.messages import Stopped


class StoppedError(Exception):
    """The runtime did not get to a script's end, or made another tensor than the IR says. It is spent."""

    def __init__(self, reason: str, exit_code: int | None = None) -> None:
        super().__init__(reason)
        self.stopped = Stopped(reason, exit_code)

    def locate(self, call: Call) -> None:
        """Notes the call that the runtime had got to."""
        dtypes = tuple(value.type.layout.dtype for value in (*call.operands, *call.results))
        self.stopped = replace(self.stopped, call=call.op, source_line=call.source_line, dtypes=dtypes)


class Runtime:
    """Starts the process, which opens its device with the first script. Its output goes to this one's."""

    def __init__(self, python: str, environ: Mapping[str, str], folder: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-I", "-u", Path(__file__).with_name("in_wheel.py"), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environ,
                cwd=folder,
            )

    def start(self, script: Script, folder: Path, fetch: bool = True) -> None:
        """Starts a script, and waits until the device is open.

        Its inputs are those that are saved in `folder`, and else zeros. Without `fetch`, the arrays that
        follow are empty.
        """
        values, path = folder / VALUES_FILE, folder / "script.py"
        path.write_text(script.text)
        request = {
            "script": str(path),
            "values": str(values) if values.exists() else None,
            "shapes": [value.type.shape for value in script.graph.arguments],
            "lines": {line: [one.name for one in made_by(call)] for line, call in script.calls.items()},
            "results": [value.name for value in script.graph.results],
            "fetch": fetch,
        }
        try:
            self._connection.send_bytes(json.dumps(request).encode())
        except OSError:
            raise self._death() from None
        (arch, mesh, cores), graph = self._receive(), script.graph
        if not arch.lower().startswith(graph.arch):
            raise StoppedError(f"it is a {arch.lower()} chip")
        if graph.mesh != ONE_CHIP and (tuple(mesh), tuple(cores)) != (graph.mesh, graph.cores):
            raise StoppedError(f"it has {mesh_text(mesh)} chips of {mesh_text(cores)} cores")

    def calls(self, script: Script) -> Iterator[tuple[Call, list[Array]]]:
        """Yields each call of the script that was started, with the tensors that it made."""
        for call in script.calls.values():
            try:
                yield call, [self._tensor(value) for value in made_by(call)]
            except StoppedError as error:
                error.locate(call)
                raise

    def results(self, script: Script) -> list[Array]:
        """Returns the results of the script, once `calls` has ended."""
        return [self._tensor(value) for value in script.graph.results]

    def finish(self, script: Script) -> None:
        """Waits until the script that was started has run to its end."""
        for _ in self.calls(script):
            pass
        self.results(script)

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _tensor(self, value: Value) -> Array:
        found, layout = self._receive(), value.type.layout
        array = np.frombuffer(self._bytes(), found["numpy_dtype"])
        made = _describe(found["shape"], f"ttnn.{found['dtype']}", found["tiled"], found["space"])
        wanted = _describe(list(value.type.shape), dtype_of(value.type), layout.tiled, layout.space)
        if made != wanted:
            raise StoppedError(f"its result is {made}, where the IR has {wanted}")
        return array.reshape(value.type.shape) if array.size or 0 in value.type.shape else array

    def _receive(self) -> Any:
        message = json.loads(self._bytes())
        if isinstance(message, dict) and "error" in message:
            raise StoppedError(message["error"])
        return message

    def _bytes(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None

    def _death(self) -> StoppedError:
        return StoppedError("its process ended", self._process.wait())


def made_by(call: Call) -> list[Value]:
    """Returns the tensors among a call's results, and then the operands that it writes to."""
    return [value for value in (*call.results, *changed_by(call)) if value.type != SEMAPHORE]


def _describe(shape: list[int], dtype: str, tiled: bool, space: str) -> str:
    return f"{shape} of {dtype.removeprefix('ttnn.')}, {'tiled' if tiled else 'row-major'}, in {space}"
