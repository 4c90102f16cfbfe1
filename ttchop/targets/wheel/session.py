"""Holds one worker of the `ttnn` wheel, and follows the scripts that it runs."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ttchop.deps.variables import MESH_DESCRIPTOR, MOCK_DESCRIPTOR, OWN_KERNELS, RUNTIME_ROOT
from ttchop.errors import TargetError
from ttchop.ir.translate import UntranslatableError
from ttchop.targets.diagnose import cause_in, plain
from ttchop.targets.environment import KERNEL_CACHE, has_space
from ttchop.targets.pjrt.messages import Broken
from ttchop.targets.pjrt.opening import spawn
from ttchop.targets.runner import MachineFaultError, NotOpenedError, RunnerSetup
from ttchop.targets.ttnn_wheel import Wheel
from ttchop.targets.wheel.messages import Opened, OpenWheel, Stopped, Untranslated
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache import key_of

_OPEN_TIMEOUT = 600.0


class WheelSession:
    """One worker, from its first script until it is stopped. `device` names what it opens, for messages."""

    def __init__(self, setup: RunnerSetup, environ: dict[str, str], device: str) -> None:
        assert setup.target.ttnn
        self.scripts = 0  # how many it was given
        self._device = device
        self._folder = setup.scratch / "script"
        (logs := setup.scratch / "wheel").mkdir(exist_ok=True)
        self._worker: Worker = spawn(setup.servers.first)
        self._worker.send(OpenWheel(str(Wheel(Path(setup.target.ttnn)).python), environ, str(logs)))

    def new_folder(self) -> Path:
        """Returns an empty folder for the next script."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        return self._folder

    def replies(self, request: object, expected: Any, timeout: float) -> Iterator[Any]:
        """Sends a request, and yields each reply that is of the `expected` types or Stopped.

        Raises UntranslatableError, TimeoutError once the device is open, and else MachineFaultError.
        """
        self.scripts += 1
        self._worker.send(request)
        deadline, opened = time.monotonic() + _OPEN_TIMEOUT, False
        while True:
            try:
                reply = self._worker.receive(
                    expected | Opened | Stopped | Untranslated | Broken, deadline - time.monotonic()
                )
            except (WorkerDiedError, TimeoutError) as error:
                if opened and isinstance(error, TimeoutError):
                    raise
                said = tail(f"{self.output()}\n{error or 'no answer'}")
                raise MachineFaultError(f"the worker of the {self._device} failed:\n{said}") from error
            match reply:
                case Opened():
                    deadline, opened = time.monotonic() + timeout, True
                case Untranslated():
                    raise UntranslatableError(reply.what)
                case Broken():
                    raise MachineFaultError(f"the worker of the {self._device} failed:\n{tail(reply.trace)}")
                case Stopped() if not opened:
                    said = f"{self.output()}\n{reply.reason}"
                    why = cause_in(said) or tail(said, 3)
                    raise WheelNotOpenedError(f"the {self._device} did not open: {why}", reply.exit_code)
                case _:
                    yield reply

    def output(self) -> str:
        """Returns what the runtime has printed since this was last asked."""
        return plain(self._worker.new_output())

    def stop(self) -> None:
        self._worker.stop()


class WheelNotOpenedError(NotOpenedError):
    """The wheel did not open its device."""

    def __init__(self, message: str, ended_with: int | None) -> None:
        super().__init__(message)
        self.ended_with = ended_with  # the exit code of its process, if that ended


def kernels_of(setup: RunnerSetup, parts: Mapping[str, str]) -> Path:
    """Returns the lasting folder for the kernels of the wheel that has these key parts."""
    build = key_of({name: parts[name] for name in ("runtime", "kernel compiler")})
    return setup.kernels / f"ttnn-{build[:16]}"


def wheel_environment(wheel: Wheel, inherited: Mapping[str, str], kernels: Path) -> dict[str, str]:
    """Returns the variables for a process that runs the wheel, less those that name another runtime."""
    if has_space(wheel.folder):
        raise TargetError(f"ttnn cannot build kernels in {wheel.folder}, as that path has a space")
    others = (MOCK_DESCRIPTOR, MESH_DESCRIPTOR, OWN_KERNELS, "LD_LIBRARY_PATH")
    return {name: value for name, value in inherited.items() if name not in others} | {
        RUNTIME_ROOT: os.fspath(wheel.root),
        KERNEL_CACHE: os.fspath(kernels),
        "TT_METAL_INSPECTOR": "0",
        "TT_METAL_INSPECTOR_RPC": "0",
        "TT_LOGGER_LEVEL": "error",  # at the default level, each core logs each call
        "LOGURU_LEVEL": "ERROR",
        "MAKE": "false",  # the kernel compiler would link through a makefile
    }
