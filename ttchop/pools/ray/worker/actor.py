"""The actor that holds one card of a node. The toolchain runs in its children, as in a local build.

Arguments and answers are MessagePack, so that Ray has only bytes to pickle.
"""

import contextlib
import os
import threading
from importlib import import_module
from typing import Any

import msgspec
from msgspec.structs import replace

from ttchop.config.store import open_store
from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.errors import InputError, TargetError, TtchopError
from ttchop.pools.local import LocalPool
from ttchop.pools.ray.fingerprint import own_code, resolve_like
from ttchop.pools.ray.messages import StartWorkers
from ttchop.records.job import Job
from ttchop.records.targets import Target
from ttchop.targets.cards import visible_cards
from ttchop_cache import StoreError


class ActorError(msgspec.Struct, tag=True):
    """The answer of a call that failed in an expected way."""

    why: str
    bad_input: bool
    not_opened: bool


class Reply(msgspec.Struct, tag=True):
    """The answer of a call that succeeded. The caller knows the type of `value`."""

    value: msgspec.Raw


def _reply(value: object) -> bytes:
    return msgspec.msgpack.encode(Reply(msgspec.Raw(msgspec.msgpack.encode(value))))


def _error_reply(error: Exception) -> bytes:
    return msgspec.msgpack.encode(
        ActorError(str(error), isinstance(error, InputError), isinstance(error, TargetError))
    )


class CardActor:
    """Tests programs on one card. Call `code`, `resolve`, `open`, `test` for each job, and `close`."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._handler: Any = None

    def code(self) -> str:
        """Returns the digest of the node's ttchop. The other calls are valid only between equal versions."""
        return own_code()

    def list_targets(self, request: bytes) -> bytes:
        """Returns the target that each of the node's cards would be."""
        wanted = msgspec.msgpack.decode(request, type=Target)
        # Ray can be set to empty the variable for an actor that holds no card, as this one does.
        if os.environ.get(VISIBLE_DEVICES) == "":
            del os.environ[VISIBLE_DEVICES]
        try:
            cards = [] if wanted.machine else visible_cards(os.environ)  # a machine is the whole node
            environs = [os.environ | {VISIBLE_DEVICES: card.address} for card in cards]
            with open_store(remote="") as store:  # with no card, `resolve_like` says so
                return _reply(
                    [resolve_like(wanted, store, environ) for environ in environs or [dict(os.environ)]]
                )
        except (TtchopError, StoreError) as error:
            return _error_reply(error)

    def resolve(self, request: bytes) -> bytes:
        """Returns this node's version of the requested target, and keeps it for `open`."""
        wanted = msgspec.msgpack.decode(request, type=Target)
        try:
            with open_store(remote="") as store:
                self._target = resolve_like(wanted, store, os.environ)
        except (TtchopError, StoreError) as error:
            return _error_reply(error)
        return _reply(self._target)

    def open(self, request: bytes) -> bytes:
        """Opens the node's store and a local pool of one worker."""
        start = msgspec.msgpack.decode(request, type=StartWorkers)
        machine = replace(start.machine, jobs=1, ray=None, residence=None)
        try:
            with self._lock:
                store = self._resources.enter_context(open_store(remote=""))
                self._resources.callback(store.maybe_gc)  # kernels pile up, and no build runs on this node
                self._folder = self._resources.enter_context(store.scratch())
                self._pool = LocalPool(self._target, machine, store, start.runs)
                self._resources.callback(self._pool.close)
        except (TtchopError, StoreError) as error:
            return _error_reply(error)
        return _reply(None)

    def test(self, request: bytes, sample: bytes | None) -> bytes:
        """Returns a job's result. `sample` is the content of its sample file, which this node cannot read."""
        job = msgspec.msgpack.decode(request, type=Job)
        path = self._folder / "sample"
        try:
            if sample is not None:
                path.write_bytes(sample)
                job = replace(job, sample=str(path))
            return _reply(self._pool.submit(job).result())
        except (TtchopError, StoreError, OSError) as error:
            return _error_reply(error)
        finally:
            path.unlink(missing_ok=True)

    def run_task(self, handler: str, task: bytes) -> bytes:
        """Returns what a module's Handler makes of a task. An actor that runs tasks is not opened."""
        try:
            with self._lock:
                if self._handler is None:
                    self._handler = import_module(handler).Handler()
                    self._resources.callback(self._handler.close)
            return _reply(self._handler(task))
        except (TtchopError, StoreError, OSError) as error:
            return _error_reply(error)

    def close(self) -> None:
        with self._lock:
            self._resources.close()
