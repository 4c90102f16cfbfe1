"""Takes the memory from tensors whose values were never worked out, and ends the worker if any is read.

Such a tensor is on the CPU, and has its usual class, shape and strides. But torch refuses every access to its
data, from any thread and from native code too, so nothing can see a wrong value. The model must not catch
that error and go on. Its message is therefore not UTF-8, and Python calls a hook as it decodes it. The hook
ends the worker, and the command loads the model again with real values (engine/context/model_workers.py).
"""

import codecs
import os
import signal
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from ttchop.frontends.messages import NEEDS_VALUES
from ttchop.frontends.worker.blame import call_for_model

_MESSAGE = NEEDS_VALUES.encode() + b"\xff"


class Unfilled:
    """The storages that have no values, in the worker that makes this and in its forks."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._worker, self._log = os.getpid(), os.dup(2)
        self._strict = codecs.lookup_error("strict")
        codecs.register_error("strict", self._on_decoding_error)
        self.guarded = False  # whether the hook hears of a read, with this torch and this Python
        self._on_read: Callable[[], None] = lambda: setattr(self, "guarded", True)
        try:
            self.add(probe := torch.empty(1, device="cpu"))
            probe.data_ptr()
        except (AttributeError, RuntimeError, UnicodeError):
            self._on_read = self.give_up

    def __contains__(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._storages

    def add(self, tensor: Any) -> None:
        """Frees a tensor's storage, so that neither it nor any view of it can be read."""
        if (storage := tensor.untyped_storage()) not in self._storages:
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _MESSAGE)
            self._storages.add(storage)

    def give_up(self) -> NoReturn:
        """Ends the worker with its forks, and tells the command that the model needs real values."""
        try:
            os.write(self._log, NEEDS_VALUES.encode())
            os.kill(self._worker, signal.SIGKILL)
        finally:
            os._exit(1)

    def _on_decoding_error(self, error: UnicodeError) -> Any:
        if isinstance(error, UnicodeDecodeError) and _MESSAGE in error.object:
            self._on_read()
        return call_for_model(self._strict, error)


def zeros_like(tensor: Any) -> Any:
    """Returns zeros with a tensor's dtype, shape and strides, in pages that take no memory until written."""
    pages = np.zeros(tensor.untyped_storage().nbytes() // 8 + 1, np.int64)
    flat = torch.from_numpy(pages).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
