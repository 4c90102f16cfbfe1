"""What the command and a fork server tell each other."""

from msgspec import Struct


class Stay(Struct):
    """A server's first message, if it is to be resident. One that ends with its command is sent None."""

    listener: int  # the descriptor of the socket that commands connect to
    owner: int | None  # a process that it must not outlive


class Serve(Struct, tag=True):
    """Asks a resident for a fork server on this connection. The answer is that server's pid."""


class Extend(Struct, tag=True):
    """Asks a resident for a fork of itself that imports more, and is then resident in the folder `home`.

    The fork's listening socket follows this message. The answer, which comes before the imports, is its pid.
    """

    home: str
    message: bytes  # for the worker module's `extend`
    cwd: str
    variables: dict[str, str]


class Spawn(Struct, tag=True):
    """Asks for a new worker, whose socket follows this message. The answer is its pid."""

    log: str
    cwd: str
    variables: dict[str, str]  # those that belong to one command (deps/variables.py)


class End(Struct, tag=True):
    """Sends a worker a signal, or none for 0. The answer is its exit code, or None while it runs.

    The server never waits for a worker, as all its other workers' requests would wait too.
    """

    pid: int
    signal: int
