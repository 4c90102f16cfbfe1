"""Starts the driver process and connects it to the cluster in a bounded time, or explains the failure."""

import contextlib
import os
import re
import socket
import sys
from typing import Any

from ttchop.deps.installed import distribution
from ttchop.errors import InputError, ToolError
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache import Store

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})")
_PROBE_TIMEOUT = 5.0
_CONNECT_TIMEOUT = 90.0
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_gcs_server_request_timeout_seconds": "20",  # also how long Ray looks for a node on this machine
}


def _check_address(address: str) -> None:
    """Raises unless Ray is installed and something listens at `address`.

    Ray itself would retry a dead address for many minutes.
    """
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found["port"]) < 65536:
        raise InputError(f"--ray takes the head's HOST:PORT, as `ray start --address` does, not {address!r}")
    if distribution("ray") is None:
        raise ToolError(f"--ray needs the ray extra:\n  {sys.executable} -m pip install 'ttchop[ray]'")
    try:
        socket.create_connection((found["host"].strip("[]"), int(found["port"])), _PROBE_TIMEOUT).close()
    except (OSError, UnicodeError) as error:
        raise ToolError(f"no Ray cluster answers at {address}: {error}") from None


class ClusterConnection:
    """The command's channel to the driver process.

    One thread may `send` while another waits in `receive` with no timeout. `close` wakes both.
    """

    def __init__(self, address: str, store: Store) -> None:
        _check_address(address)
        self.address = address
        self._worker: Worker | None = None
        self._resources = contextlib.ExitStack()
        folder = self._resources.enter_context(store.scratch())
        environment = _RAY_SETTINGS | dict(os.environ)
        self._server = ForkServer("ttchop.pools.ray.worker.driver", None, folder, environment, cwd=folder)
        self._resources.callback(self._server.close)

    def connect(self, request: object) -> None:
        """Has the driver join the cluster, and sends it `request`."""
        worker = self._server.spawn()
        worker.send(self.address)
        if problem := self._receive(worker, str | None, _CONNECT_TIMEOUT):
            raise ToolError(
                f"cannot join the Ray cluster at {self.address}: {problem}\n"
                "This machine must be one of its nodes, with the same Ray, Python and token:\n"
                f"""  ray start --address {self.address} --resources '{{"TTNPU": 0}}'"""
            )
        worker.send(request)
        self._worker = worker

    def send(self, message: object) -> None:
        assert self._worker
        self._worker.send(message)

    def wait(self, timeout: float) -> bool:
        """Returns whether `receive` has something to report within `timeout` seconds."""
        assert self._worker
        return self._worker.wait(timeout)

    def receive(self, expected: object, timeout: float | None = None) -> Any:
        """Returns the driver's next message. Raises ToolError if it has died or the timeout passes."""
        assert self._worker
        return self._receive(self._worker, expected, timeout)

    def _receive(self, worker: Worker, expected: object, timeout: float | None) -> Any:
        try:
            return worker.receive(expected, timeout)
        except TimeoutError:
            raise ToolError(f"the Ray cluster at {self.address} gave no answer in {timeout:g} s") from None
        except (WorkerDiedError, OSError):
            raise ToolError(
                f"lost the Ray cluster at {self.address}:\n{tail(worker.new_output(), 5)}"
            ) from None

    def close(self) -> None:
        self._resources.close()
