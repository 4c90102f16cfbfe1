"""The original's first step: a build's capture, made in this process on live objects."""

import json
import os
import random
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import numpy as np
import torch

from ttchop.config.store import open_store
from ttchop.engine.results.module_records import module_records
from ttchop.frontends.worker.capture.forward import ForwardCapture
from ttchop.frontends.worker.code.source import Sources
from ttchop.frontends.worker.load.model_and_inputs import load_model_and_inputs
from ttchop.records.capture import Capture
from ttchop.records.manifest import Manifest
from ttchop.records.options import Options
from ttchop.records.run import Analysis, ModelRun, Provenance, Toolchain, Work
from ttchop.report.original.unique_modules import unique_modules
from ttchop.report.view import Blobs, View
from ttchop.targets.resolve import resolve

_UNKNOWN = "unknown"
_RESULTS = ("status", "failed_ops", "op_by_op_report_path", "evidence", "findings", "complete", "notes")


def list_modules(load: Callable[[], Any], get_inputs: Callable[[], Any], name_device: bool) -> dict[str, Any]:
    """Captures a model, and returns what unique_modules.json holds before anything is tested."""
    with _random_state_kept():
        made = ForwardCapture(
            load_model_and_inputs(load, get_inputs, None), Sources(os.getcwd(), {}), {}, numbers=False
        )
        made.run()
    capture = Capture(
        nodes=tuple(made.tree.nodes), calls=tuple(made.calls), groups=made.groups, manifest=Manifest()
    )
    modules, units = module_records(capture, visits=[], observations=[], options=Options())
    analysis = Analysis(
        model_class=modules[0].class_name,
        model=getattr(load, "__name__", _UNKNOWN),
        command=(),
        analysed_at=datetime.now().isoformat(timespec="microseconds"),
        hostname=socket.gethostname() if name_device else _UNKNOWN,
        options=Options(),
        toolchain=_toolchain(name_device),
        provenance=Provenance(),
        modules=modules,
        units=units,
        tests={},
        findings=(),
    )
    model = ModelRun(name=analysis.model_class, analysis=analysis, work=Work())
    listed: dict[str, Any] = json.loads(unique_modules(View(model, analysis, Blobs(lambda _: None))))
    for part in (listed["metadata"], *listed["modules"]):
        for name in _RESULTS:
            part.pop(name, None)
    if not name_device:
        listed["metadata"]["device_mesh"] = _UNKNOWN
    return listed


def _toolchain(name_device: bool) -> Toolchain:
    """Returns what a build would test on, or with no `name_device` a record that names nothing."""
    if not name_device:
        return Toolchain(front_end=_UNKNOWN, target=_UNKNOWN, arch=_UNKNOWN, plugin=_UNKNOWN, parts={})
    with open_store() as store:
        target = resolve(Options(), store)
    return Toolchain(front_end=_UNKNOWN, target=target.name, arch=target.arch, plugin=target.label, parts={})


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restores the caller's random generators after the block, as a capture seeds them all."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
