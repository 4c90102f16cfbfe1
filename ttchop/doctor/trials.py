"""Tries the store, the front end and the target, each with one small job."""

import contextlib
import os
import shutil
import subprocess
import sys

from msgspec.structs import replace

from ttchop.doctor import Check
from ttchop.doctor.installation import reinstall
from ttchop.errors import ToolError
from ttchop.frontends.choice import front_end_named
from ttchop.frontends.toolchain import worker_environment
from ttchop.pools.pool import open_pool
from ttchop.records.job import Job
from ttchop.records.targets import Machine, Target
from ttchop.targets import sfpi
from ttchop.targets.cards import visible_cards
from ttchop.targets.runner import CANARY, CANARY_TOLERANCE
from ttchop.workers.process import describe_exit, tail
from ttchop_cache import Store, StoreError, format_size

_EXPORT = """
from ttchop.frontends.worker.startup import load_exporter
load_exporter({exporter!r})
import torch, torch_xla, torch_xla.core.xla_model as xm
assert "stablehlo.tanh" in xm.get_stablehlo([torch.ones(2).to("xla").tanh()])
"""
_EXPORT_TIMEOUT = 300.0
_COMPARED = replace(CANARY, tolerance=CANARY_TOLERANCE)
# The free space that a store needs: a plugin's runtime, twice over while it is unpacked, and the kernels
# of a few models.
_ROOM = 2 * 1024**3
ANOTHER_STORE = "make room, or name another folder in TTCHOP_CACHE_DIR"


def try_store(store: Store) -> Check:
    """Checks that the store can be written and has room."""
    try:
        with store.scratch() as folder:
            (folder / "probe").write_bytes(b"probe")
        size, free = store.stats().size, shutil.disk_usage(store.root).free
    except (StoreError, OSError) as error:
        return Check("store", "problem", str(error), ANOTHER_STORE)
    detail = f"{store.root}: {format_size(size)} of {format_size(store.max_size)}, {format_size(free)} free"
    return Check("store", "ok", detail) if free >= _ROOM else Check("store", "note", detail, ANOTHER_STORE)


def try_export(front_end: str) -> Check:
    """Checks, in a process of its own, that torch-xla exports one op and that the front end loads."""
    script, shown = (
        _EXPORT.format(exporter=front_end_named(front_end).exporter),
        "torch-xla exports StableHLO",
    )
    if trial := front_end_named(front_end).trial:
        script += trial
        shown += f", and the front end {front_end} loads"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", script],
            env=worker_environment(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_EXPORT_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return Check("export", "problem", f"torch-xla gave no answer in {_EXPORT_TIMEOUT:g} s", reinstall())
    if done.returncode:
        return Check("export", "problem", tail(done.stderr, 1) or describe_exit(done.returncode), reinstall())
    return Check("export", "ok", shown)


def try_target(target: Target, machine: Machine, store: Store) -> list[Check]:
    """Runs an addition on the target, or on each of its cards. A bad choice of cards is an InputError."""
    machines: dict[str, Machine] = {target.name: replace(machine, jobs=1)}
    if target.info.uses_cards:  # each gets its own pool, as a shared one would skip a broken card
        names = machine.devices or [str(card.number) for card in visible_cards(os.environ, target.arch)]
        machines = {f"card {name}": replace(machine, devices=(name,)) for name in names}
    return [_try_canary(name, target, each, store) for name, each in machines.items()]


def try_wheel(mock: Target, store: Store) -> Check:
    """Runs an addition on the mock card of the `ttnn` wheel, which takes what exceeds the host budget."""
    return _try_canary("runtime", mock, Machine(jobs=1), store, replace(CANARY, depth="fit", host_budget=1))


def _try_canary(name: str, target: Target, machine: Machine, store: Store, job: Job = _COMPARED) -> Check:
    try:
        with contextlib.closing(open_pool(target, machine, store, runs=True)) as pool:
            verdict = pool.submit(job).result().verdict
    except (ToolError, StoreError) as error:
        if sfpi.MISSING in str(error):
            return Check(name, "problem", str(error).partition("\n")[0], sfpi.INSTALL_COMMAND)
        # Where kernels execute, the fault may be the card's or the simulator's, which no reinstall mends.
        return Check(name, "problem", str(error), None if target.info.executes_kernels else reinstall())
    if verdict.kind:
        return Check(name, "problem", f"an addition ends in {verdict.kind}: {verdict.message}")
    return Check(
        name, "ok", f"an addition {'ran, with the right numbers' if verdict.numbers else verdict.stage}"
    )
