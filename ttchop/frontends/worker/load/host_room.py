"""Refuses a model whose weights, inputs or activations cannot fit the host, before their memory is taken.

A small model pays only for a look at each ATen call. Once a load or a forward pass is about to have made a
sixteenth of the host's memory, a fork rehearses the rest of it with large tensors on the meta device, and
adds up those that are alive together. Where the rehearsal cannot get through, a call is still refused if its
own results do not fit. What is not a tensor of torch's is left to workers/watchdog.py.
"""

import inspect
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ttchop.deps.ownership import owner
from ttchop.errors import InputError
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import frames_from
from ttchop.frontends.worker.code.tree import collecting_code
from ttchop.frontends.worker.load.large_tensors import (
    Forecasts,
    Keywords,
    LargeOnMeta,
    allocates,
    bytes_in,
    loading_checkpoints,
    surely_small,
)
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.rehearsal import Rehearsal
from ttchop.frontends.worker.tensors.key_text import tensor_type
from ttchop.frontends.worker.tensors.modes import OpMode
from ttchop.frontends.worker.tensors.plain_calls import tensors_of
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.options import Options
from ttchop.workers import memory
from ttchop_cache import format_size

_REHEARSED_FROM = 1 / 16  # of the host's memory
_MOST_NAMED = 4


class _NoRoom(BaseException):
    """Unwinds the model's code, which may catch any Exception. It holds what does not fit."""


class HostRoom(OpMode):
    """Watches a load, or else the forward pass of a model that is `loaded`. See `watching`."""

    def __init__(self, options: Options, loaded: ModelAndInputs | None = None) -> None:
        super().__init__()
        self._options = options
        self._loaded = loaded
        self._most = memory.most_own_bytes()
        self._unrehearsed = self._most * _REHEARSED_FROM  # the bytes that may still be made without one
        if loaded and loaded.weightless:
            self._unrehearsed = float("inf")
        self._forecasts = Forecasts()
        self._rehearsal: Rehearsal | None = None  # only in its fork
        self._tally: _Tally

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises InputError where the block's tensors would not fit."""
        try:
            with loading_checkpoints(self._on_checkpoint), self:
                yield
        except _NoRoom as found:
            raise self._refusal(str(found)) from None
        except InputError as error:
            if isinstance(error.__cause__, MemoryError):  # as numpy raises it
                raise InputError(f"{error}\n{self._way_out()}") from error.__cause__
            raise
        finally:
            if self._rehearsal:
                self._rehearsal.finish()

    def after_load(self, loaded: ModelAndInputs) -> None:
        """Has a rehearsal of the load go on with the forward pass. Call it last in `watching`."""
        if not self._rehearsal:
            return
        self._loaded, inputs = loaded, _named_inputs(loaded)
        weights = _named_weights(loaded.model)
        real = {name: one for name, one in (weights | inputs).items() if self._tally.is_for_host(one)}
        if self._rehearsal.finding:
            parts = {"its weights": weights, "its inputs": inputs}
            what, tensors = max(parts.items(), key=lambda part: _size(part[1], real))
            if _size(tensors, real) > self._most / 2:
                self._rehearsal.report(_describe_all(what, {n: tensors[n] for n in tensors if n in real}))
        elif len(real) == len(weights | inputs):
            self._tally.counts_all = True
            replace(loaded, weightless=False).forward_pass(HostCopies())()

    def check_weights(self, model: Any) -> None:
        """Raises InputError if the weights of a model on the meta device would not fit."""
        if _size(weights := _named_weights(model), weights) + memory.own_bytes() > self._most:
            raise self._refusal(_describe_all("its weights", weights))

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        if not self._rehearsal and allocates(func):
            if self._unrehearsed > 0 and surely_small(args, kwargs):
                result = call_for_model(func, *args, **kwargs)
                if isinstance(result, torch.Tensor) and result.is_cpu:
                    self._unrehearsed -= bytes_in([result])
                return result
            with collecting_code(None):
                self._make_room(func, self._forecasts.of(func, args, kwargs))
        if self._rehearsal:
            return self._rehearse(self._rehearsal, func, args, kwargs)
        return call_for_model(func, *args, **kwargs)

    def _make_room(self, func: Any, made: list[Any]) -> None:
        """Raises if there is no room for these results, or for what follows. It also returns in a fork."""
        self._unrehearsed -= (size := bytes_in(made))
        # A fork has no other threads, so it would wait in vain for what they load.
        if self._unrehearsed <= 0 and sum(not thread.daemon for thread in threading.enumerate()) == 1:
            self._unrehearsed, held = float("inf"), memory.own_bytes()
            if (rehearsal := Rehearsal()).is_fork:
                self._rehearsal = rehearsal  # first, so that the fork ends with the block whatever fails
                self._tally = _Tally(held, counts_all=bool(self._loaded))
                return
            if rehearsal.finding:
                raise _NoRoom(rehearsal.finding)
        if size > self._most / 1000 and (needed := memory.own_bytes() + size) > self._most:
            raise _NoRoom(self._describe_call(func, made, needed))

    def _rehearse(self, rehearsal: Rehearsal, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        rehearsal.note_progress()
        result = self._tally.on_op(func, args, kwargs)
        if self._tally.held > self._most and not rehearsal.finding:
            rehearsal.report(self._describe_call(func, tensors_of(result), self._tally.held))
            if self._loaded:  # a load goes on, as only its end gives the tensors their names
                rehearsal.finish()
        return result

    def _on_checkpoint(self, path: str, size: int) -> bool:
        if not self._rehearsal and memory.own_bytes() + size > self._most:
            raise _NoRoom(f"the checkpoint {os.path.basename(path)} takes {format_size(size)}")
        return bool(self._rehearsal)

    def _describe_call(self, func: Any, made: list[Any], needed: int) -> str:
        """Returns which call makes these tensors, in which module and on which line."""
        frames = list(frames_from(sys._getframe()))
        paths = {id(one): path for path, one in self._loaded.model.named_modules()} if self._loaded else {}
        path = next(filter(None, (paths.get(id(frame.f_locals.get("self"))) for frame in frames)), None)
        own = next((one for one in frames if owner(one.f_code.co_filename) in ("user", "library")), None)
        text = (
            func._schema.name
            + (f" in {path}" if path else "")
            + (f" at {os.path.basename(own.f_code.co_filename)}:{own.f_lineno}" if own else "")
            + f" makes {', '.join(map(tensor_type, made[:_MOST_NAMED]))} ({format_size(bytes_in(made))})"
        )
        if not self._loaded:
            return f"{text}, and with that the load needs {format_size(needed)}"
        inputs = list(_named_inputs(self._loaded).items())[:_MOST_NAMED]
        given = ", ".join(f"{name} ({tensor_type(one)})" for name, one in inputs)
        return f"{text}, and with that the forward pass on {given or 'no tensor'} needs {format_size(needed)}"

    def _refusal(self, finding: str) -> InputError:
        host = f"{memory.LIMIT_VARIABLE} allows" if memory.given_limit() else "it has"
        return InputError(
            f"the model does not fit this machine, as {host} {format_size(self._most)} of memory: {finding}."
            f"\n{self._way_out()}"
        )

    def _way_out(self) -> str:
        sizes = [f"--arg {name}={text}" for name, text in self._options.args.items() if text.isdigit()]
        smaller = f"Lower {' or '.join(sizes)}" if sizes else "Make the model or its inputs smaller"
        if self._options.no_weights:
            return f"{smaller}. --no-weights spares only those tensors of torch's whose values are not read."
        return f"{smaller}, or give --no-weights, which tests it at this size without its large tensors."


class _Tally(LargeOnMeta):
    """Makes a rehearsal's ATen calls. `held` is the memory that the host would hold by now.

    Unless it `counts_all`, tensors that the model itself puts on meta are left out.
    """

    def __init__(self, held: int, counts_all: bool) -> None:
        super().__init__(allowance=-1)
        self.held = held
        self.counts_all = counts_all
        self._counted: set[int] = set()  # the ids of storages
        # On meta, attention would be written out, with a square of scores that the host's kernel never holds.
        self._kernels = torch.library.Library("aten", "IMPL")
        self._kernels.impl("scaled_dot_product_attention", _attention_result, "AutogradMeta")

    def is_for_host(self, tensor: Any) -> bool:
        return not tensor.is_meta or id(tensor.untyped_storage()) in self._counted

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        given = tensors_of((args, kwargs))
        if func is torch.ops.aten._local_scalar_dense.default and given[0].is_meta:
            return torch.ones((), dtype=given[0].dtype).item()
        device = kwargs.get("device")
        for_host = all(map(self.is_for_host, given)) and not (device and device.type == "meta" and not given)
        result = super().on_op(func, args, kwargs)
        if allocates(func) and (for_host or self.counts_all):
            for storage in (one.untyped_storage() for one in tensors_of(result) if one.is_meta):
                if id(storage) not in self._counted:
                    self._counted.add(id(storage))
                    self.held += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return result

    def write_unknown(self, target: Any) -> Any:
        return target

    def _free(self, storage: int, size: int) -> None:
        self._counted.remove(storage)
        self.held -= size


def _attention_result(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    return query.new_empty((*query.shape[:-1], value.shape[-1]), device="meta")


def _named_weights(model: nn.Module) -> dict[str, Any]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _named_inputs(loaded: ModelAndInputs) -> dict[str, Any]:
    """Returns the tensors of the inputs, by the names that `forward` gives them."""
    try:
        named = inspect.signature(loaded.model.forward).bind_partial(*loaded.args).arguments | loaded.kwargs
    except (TypeError, ValueError):
        named = {"args": loaded.args} | loaded.kwargs
    found = {name: list(tensors_in(value)) for name, value in named.items()}
    return {
        f"{name}[{index}]" if len(tensors) > 1 else name: tensor
        for name, tensors in found.items()
        for index, tensor in enumerate(tensors)
    }


def _size(tensors: Mapping[str, Any], counted: Mapping[str, Any]) -> int:
    return bytes_in([one for name, one in tensors.items() if name in counted])


def _describe_all(what: str, tensors: Mapping[str, Any]) -> str:
    name, largest = max(tensors.items(), key=lambda item: bytes_in([item[1]]))
    return (
        f"{what} take {format_size(_size(tensors, tensors))} (the largest is {name}, {tensor_type(largest)})"
    )
