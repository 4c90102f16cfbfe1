"""Finds a cluster's nodes, and starts and calls the actors on them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ttchop.errors import InputError, TargetError, ToolError
from ttchop.pools.ray.fingerprint import own_code
from ttchop.pools.ray.worker.actor import ActorError, CardActor, Reply
from ttchop.workers.process import tail

# Ray's own name for a Tenstorrent card. Other jobs that ask for it are kept off ours.
RESOURCE = "TTNPU"
CALL_TIMEOUT = 120.0
_CLOSE_TIMEOUT = 40.0

_Actor = ray.remote(CardActor)


class ClusterNode(NamedTuple):
    """A node, with the number of cards that it declares."""

    id: str
    name: str
    cards: int


def live_nodes() -> list[ClusterNode]:
    """Returns the live nodes that declare cards, by name."""
    nodes = (
        ClusterNode(node["NodeID"], node["NodeName"], int(node["Resources"].get(RESOURCE, 0)))
        for node in ray.nodes()
        if node["Alive"]
    )
    return sorted((node for node in nodes if node.cards), key=lambda node: node.name)


def start_actor(node: ClusterNode, cards: int) -> Any:
    return _Actor.options(
        num_cpus=0,
        resources={RESOURCE: cards},
        scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        max_concurrency=2,  # `close` interrupts `test`
    ).remote()


def await_reply(call: Any, expected: object, timeout: float | None = CALL_TIMEOUT) -> Any:
    """Returns the value of an actor's call, or raises the error that the actor answered with."""
    answer = msgspec.msgpack.decode(ray.get(call, timeout=timeout), type=Reply | ActorError)
    if isinstance(answer, ActorError):
        raise (InputError if answer.bad_input else TargetError if answer.not_opened else ToolError)(
            answer.why
        )
    return msgspec.msgpack.decode(answer.value, type=expected)


def check_version(actor: Any, timeout: float | None) -> None:
    if ray.get(actor.code.remote(), timeout=timeout) != own_code():
        raise ToolError("it has another version of ttchop")


def close_actors(actors: Iterable[Any]) -> None:
    """Has each actor close its card. Ray would kill them, and a card that is left open may need a reset."""
    if calls := [actor.close.remote() for actor in actors]:
        ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_TIMEOUT)


def reason(error: Exception) -> str:
    """Returns an error's cause, without the text that Ray puts around it."""
    if isinstance(error, GetTimeoutError):
        return "it did not answer in time"
    if isinstance(error, RayError):  # the cause follows lines about the actor, and general advice follows it
        return tail(str(error), 1).partition(". ")[0]
    return str(error)
