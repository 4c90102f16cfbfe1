"""Starts a PJRT worker, and has it open the device."""

import time

from ttchop.errors import InputError, TargetError, ToolError
from ttchop.records.targets import Target
from ttchop.targets import libtt, sfpi
from ttchop.targets.backend import backend_of
from ttchop.targets.diagnose import CHIP_IN_USE, cause_in, plain, says_card_is_stuck
from ttchop.targets.pjrt.messages import OpenDevice
from ttchop.targets.runner import NotOpenedError
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache.notices import notify

_OPEN_TIMEOUT = 600.0


def spawn(server: ForkServer) -> Worker:
    """Returns a new worker. Raises TargetError if the server could not load the plugin."""
    try:
        return server.spawn()
    except ToolError as error:
        raise TargetError(str(error)) from None


def open_worker(server: ForkServer, request: OpenDevice, target: Target) -> Worker:
    """Returns a new worker that has the target's chip open."""
    worker = spawn(server)
    worker.send(request)
    try:
        _check_arch(target, _await_opening(worker, target))
    except BaseException:
        worker.stop()
        raise
    worker.new_output()
    return worker


def _await_opening(worker: Worker, target: Target) -> str:
    """Waits until a worker has opened the device, and returns the chip's architecture."""
    deadline, said, waiting = time.monotonic() + _OPEN_TIMEOUT, "", False
    while time.monotonic() < deadline:
        if worker.wait(1):
            try:
                return str(worker.receive(str))
            except WorkerDiedError as error:
                raise _not_opened(target, said + plain(worker.new_output()), str(error)) from None
        said += plain(worker.new_output())
        # The runtime's own lock: waiting for it is no hang, however long it takes.
        if busy := CHIP_IN_USE.search(tail(said, 1)):
            deadline = time.monotonic() + _OPEN_TIMEOUT
            if not waiting:
                notify(f"Another program has the card. {busy[0]}")
            waiting = True
    raise _not_opened(target, said, f"no answer in {_OPEN_TIMEOUT:g} s", hung=True)


def _not_opened(target: Target, said: str, ending: str, hung: bool = False) -> TargetError:
    """Returns the error for a device that did not open. `said` is what the worker printed."""
    why = (cause_in(said) or tail(said) or ending).strip()
    if known := libtt.why_it_may_not_open(target):
        why += f"\n{known}"
    if sfpi.MISSING in said:
        why += f"\nTenstorrent's wheel installs that kernel compiler with `{sfpi.INSTALL_COMMAND}`."
    lasting = backend_of(target.info).opening_error(target, said, why)
    stuck = hung or says_card_is_stuck(said)
    return lasting or NotOpenedError(f"the {target.arch} {target.name} target did not open: {why}", stuck)


def _check_arch(target: Target, opened: str) -> None:
    """Raises InputError for another chip than the target names, under which no verdict may be stored."""
    if "unknown" not in (target.arch, opened) and not opened.lower().startswith(target.arch):
        raise InputError(f"the {target.name} target is a {opened} chip, not {target.arch}")
