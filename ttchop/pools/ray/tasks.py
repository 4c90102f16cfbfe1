"""Runs tasks that each take a whole card of the cluster, such as the build of a model.

A task is bytes for the `Handler` of a module that the caller names. Each card's actor makes one, calls it for
each task, and closes it at the end. If it raises TtchopError, the task is offered to the other nodes.
"""

from collections.abc import Callable, Generator
from contextlib import closing, suppress

from ttchop.errors import ToolError
from ttchop.pools.ray.connection import ClusterConnection
from ttchop.pools.ray.messages import RunTasks, TaskAnswer
from ttchop.records.targets import Machine
from ttchop_cache import Store

_POLL_SECONDS = 0.2
_CLOSE_GRACE = 60.0


def run_tasks(
    machine: Machine, store: Store, handler: str, tasks: list[bytes], check_time: Callable[[], object]
) -> Generator[TaskAnswer, None, None]:
    """Yields each node's answer or refusal as it comes. `check_time` raises to end the wait."""
    assert machine.ray is not None
    with closing(ClusterConnection(machine.ray, store)) as connection:
        connection.connect(RunTasks(handler, tasks, machine.jobs))
        try:
            while True:
                check_time()
                if connection.wait(_POLL_SECONDS):
                    if (answer := connection.receive(TaskAnswer | None)) is None:
                        return
                    yield answer
        finally:
            connection.send(None)
            with suppress(ToolError):  # the driver ends once it has closed the cards in order
                while True:
                    connection.receive(TaskAnswer | None, _CLOSE_GRACE)
