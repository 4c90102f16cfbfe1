"""Typed messages over a socket: a length, then MessagePack."""

import os
import select
import socket
import struct
import time
from typing import Any

from ttchop.records.packing import pack, unpack

_HEADER_BYTES = 8
_CREDENTIALS = struct.Struct("iII")  # process, user and group


class Channel:
    """One end of a connection between two processes."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        data = pack(message)
        self.connection.settimeout(None)
        self.connection.sendall(len(data).to_bytes(_HEADER_BYTES) + data)

    def receive(self, expected: object, timeout: float | None = None) -> Any:
        """Returns the next message, decoded as the type `expected`.

        Raises EOFError if the other side is gone, or TimeoutError.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        size = int.from_bytes(self._read(_HEADER_BYTES, deadline))
        return unpack(self._read(size, deadline), expected)

    def send_socket(self, other: socket.socket) -> None:
        socket.send_fds(self.connection, [b"s"], [other.fileno()])

    def receive_socket(self) -> socket.socket:
        """Returns what the other side gave to `send_socket`. Raises EOFError if that side is gone."""
        descriptors = socket.recv_fds(self.connection, 1, 1)[1]
        if not descriptors:
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    @property
    def is_own_user(self) -> bool:
        """Whether the other side runs as this process's user."""
        credentials = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())

    def wait(self, timeout: float) -> bool:
        """Returns whether a message or the end has come within `timeout` seconds. It reads nothing."""
        return self._poll(select.POLLIN, timeout)

    def has_hung_up(self, timeout: float) -> bool:
        """Returns whether the end has come within `timeout` seconds."""
        return self._poll(select.POLLRDHUP, timeout)

    def close(self) -> None:
        self.connection.close()

    def _poll(self, event: int, timeout: float) -> bool:
        if (descriptor := self.connection.fileno()) < 0:  # it was closed, maybe by another thread
            return True
        waiting = select.poll()
        waiting.register(descriptor, event)
        return bool(waiting.poll(timeout * 1000))

    def _read(self, size: int, deadline: float | None) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            self.connection.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-6))
            try:
                count = self.connection.recv_into(rest)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
