"""Exports through `torch.compile(backend="tt")`, with its decompositions and composites."""

import importlib
import os
import traceback
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch_xla.experimental import plugins

from ttchop.deps.variables import BACKEND_PREFIX
from ttchop.errors import InputError, ToolError
from ttchop.frontends.messages import DeviceLease
from ttchop.frontends.worker.trace.compiled import CompiledExport
from ttchop.frontends.worker.trace.evaluators import Evaluator, evaluate_with_jax
from ttchop.targets.pjrt.worker import plugin

_BACKEND, _DEVICE = "tt", "TT"


class LeasedDevice:
    """The target as torch-xla's device for one export, as the backend lowers ops for the device at hand."""

    def __init__(self, lease: DeviceLease) -> None:
        self._lease = lease

    def open(self, folder: Path) -> None:
        """Opens the device in the lease's environment. The runtime's files go into `folder`."""
        library = self._lease.target.plugin

        class Plugin(plugins.DevicePlugin):  # type: ignore[misc]
            """Points torch-xla at the target's plugin."""

            def library_path(self) -> str | None:
                return library

            def configure_single_process(self) -> None:
                pass

        variables = {name: value for name, value in self._lease.environ.items() if _is_the_runtimes(name)}
        for name in list(filter(_is_the_runtimes, os.environ)):
            del os.environ[name]
        os.environ.update(variables, TMPDIR=str(folder))
        plugins.use_dynamic_plugins()
        plugins.register_plugin(_DEVICE, Plugin())
        torch_xla.runtime.set_device_type(_DEVICE)
        with chdir(folder):  # the runtime writes files where it starts
            plugin.preload(str(library))
            os.environ.update(variables)  # libtt points its runtime at a new copy, whose kernels are cold
            torch_xla.device()

    def close(self) -> None:
        """Shuts the runtime down if it holds a real card."""
        if self._lease.target.info.uses_cards:
            os.chdir(os.environ["TMPDIR"])
            torch_xla._XLAC._prepare_to_exit()
            plugin.shut_down(self._lease.target)


class TenstorrentExport(CompiledExport):
    """An export that calls the module through Tenstorrent's backend for torch.compile."""

    @classmethod
    def load_backend(cls) -> None:
        """Imports tt_torch. The first pass runs without it, as it rewrites torch's functions on the CPU."""
        _require_unused_device()
        # torch-xla reads this as on. Given "1", tt_torch would parse the model's files again for every op.
        os.environ["XLA_HLO_DEBUG"] = "true"
        try:
            importlib.import_module("torch_plugin_tt")  # it imports tt_torch, and sets dynamo up for it
        except Exception as error:
            reason = "".join(traceback.format_exception_only(error)).strip()
            raise ToolError(
                f"tt_torch does not load: {reason}\n--front-end dynamo does without it."
            ) from None

    @classmethod
    def leased_device(cls, lease: DeviceLease) -> LeasedDevice:
        _require_unused_device()
        return LeasedDevice(lease)

    def _make_evaluator(self) -> Evaluator:
        # A value that the model reads on the host must not depend on whether the card can compute it.
        return evaluate_with_jax

    def _prepare_backend(self) -> Callable[..., Any]:
        backend: Callable[..., Any] = torch._dynamo.lookup_backend(_BACKEND)
        # tt-xla also trains with tt_legacy_compile, which gives the same graphs without the bridge.
        return (
            partial(backend, options={"tt_enable_torch_fx_fusion_pass": False})
            if self._plan.training
            else backend
        )


EXPORTER = TenstorrentExport


def _is_the_runtimes(name: str) -> bool:
    """Returns whether a variable comes with the lease. The backend's stay as the model set them."""
    return name.startswith("TT") and not name.startswith(BACKEND_PREFIX)


def _require_unused_device() -> None:
    if torch_xla._XLAC._xla_runtime_is_initialized():
        raise InputError(
            "the model's file used the XLA device while it was loaded, so the tt front end cannot open"
            " its own. Leave the model and its inputs on the CPU, and call torch_xla.device() and the like"
            ' only under `if __name__ == "__main__":`.'
        )
