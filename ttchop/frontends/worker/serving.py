"""What the workers for PyTorch models and for IR files share: the request loop, and a process per export."""

import os
import re
import secrets
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError, describe_error
from ttchop.frontends import messages
from ttchop.frontends.messages import Answer, Exported, Refusal, Subgraph
from ttchop.ir.worker.parts import parts_of
from ttchop.own_code import PACKAGE
from ttchop.records.capture import Capture
from ttchop.records.export import Export, ExportError
from ttchop.records.manifest import Manifest
from ttchop.records.packing import pack
from ttchop.records.vetted import vetted
from ttchop.records.workaround import Equality
from ttchop.targets.diagnose import machine_fault
from ttchop.workers.channel import Channel
from ttchop.workers.forking import end, fork
from ttchop.workers.process import WorkerDiedError, tail
from ttchop_cache import digest

# Left out of an export's log: torch-xla's remark on each cut, and a crash's list of libraries and our frames.
_NOISE = re.compile(f'Unexpected Execution Analysis|Extension modules: |  File "{re.escape(PACKAGE)}/')
_OWN_WORDS = vetted(errors=True)  # the message of a hang or a crash is ours, or that of a failed check
_LONGEST_LOG = 1024**2
_OPEN_TIMEOUT, _CLOSE_GRACE = 600.0, 30.0


class LoadedModel(Protocol):
    """What a worker serves: a PyTorch model, or a set of IR files."""

    capture: Capture

    def answer(self, request: messages.Request) -> object: ...


class ExportDevice(Protocol):
    """A device that an export's process holds while it works."""

    def open(self, folder: Path) -> None: ...

    def close(self) -> None: ...


def serve_requests(
    channel: Channel,
    load: Callable[[messages.Load], LoadedModel],
    read: Callable[[], Manifest] = Manifest,
    compare: Callable[[messages.Compare], Equality] | None = None,
) -> None:
    """Loads a model on the first request, and answers requests about it until the command hangs up.

    An error becomes a Refusal. `read` gives the manifest for it, so that `watch` knows what to wait for.
    The first request may also be for `compare`, which loads the model itself.
    """
    model: LoadedModel | None = None
    while True:
        request = channel.receive(messages.Request if model else messages.Load | messages.Compare)
        try:
            answer: object
            if isinstance(request, messages.Compare) and compare:
                answer = messages.Compared(compare(request), read())
            elif model is None:
                model = load(request)
                answer = model.capture
            elif isinstance(request, messages.AboutGraph):
                answer = _about_graph(request)
            else:
                answer = model.answer(request)
            channel.send(Answer(pack(answer)))
        except Exception as error:
            channel.send(Refusal(describe_error(error), isinstance(error, InputError), read()))


def _about_graph(request: messages.AboutGraph) -> object:
    parts = parts_of(request.text, request.whole)
    if isinstance(request, messages.MakeSubgraph):
        return Subgraph(*parts.of(request.lines))
    if isinstance(request, messages.ShardingsAt):
        return parts.shardings_at(request.line, request.axes)
    return parts.result_specs()


def export_in_subprocess(
    work: Callable[[], Exported],
    scratch: Path,
    timeout: float,
    device: ExportDevice | None = None,
    again: Callable[[], Exported] | None = None,
) -> Exported:
    """Runs `work` in a forked process, and returns its export with the process's output as the log.

    A hang in `work` becomes the export's error, and so does a crash that a second try repeats, with `again`
    if that is given. What says nothing about the model raises ToolError: one that `work` raises, a device
    that does not open, a kill from outside, or a death for want of memory or disk.
    """
    answer, output = _try_export(work, scratch, timeout, device)
    if isinstance(answer, WorkerDiedError):
        answer, output = _try_export(again or work, scratch, timeout, device)
    if isinstance(answer, TimeoutError):
        error = ExportError(
            f"the export gave no answer in {timeout:g} s", tail(output, 50), step=0, kind="timeout"
        )
        answer = Exported(Export(error=error, vetted=_OWN_WORDS))
    elif isinstance(answer, WorkerDiedError):
        answer = Exported(Export(error=_crash(answer, output), vetted=_OWN_WORDS))
    if not output:
        return answer
    name = digest(output.encode())
    return replace(
        answer, export=replace(answer.export, log=name), blobs=answer.blobs | {name: output.encode()}
    )


def _try_export(
    work: Callable[[], Exported], scratch: Path, timeout: float, device: ExportDevice | None
) -> tuple[Exported | WorkerDiedError | TimeoutError, str]:
    """Runs `work` once in a forked process, and returns how that ended and what it printed."""

    def child() -> None:
        ours.close()
        os.register_at_fork(after_in_child=theirs.close)  # or a fork of the export would hide its death
        if device:
            device.open(Path(folder))
        Channel(theirs).send(True)
        try:
            Channel(theirs).send(work())
        except Exception as error:
            Channel(theirs).send(Refusal(describe_error(error, "ttchop's export"), False))
        if device:
            device.close()

    log = scratch / f"export-{secrets.token_hex(8)}.log"
    log.touch()
    ours, theirs = socket.socketpair()
    opened = False
    with ours, tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        with theirs:
            pid = fork(child, str(log))
        answer: Exported | Refusal | EOFError | TimeoutError
        try:
            opened = Channel(ours).receive(bool, _OPEN_TIMEOUT)
            answer = Channel(ours).receive(Exported | Refusal, timeout)
        except (EOFError, TimeoutError) as no_answer:
            answer = no_answer
        exits = isinstance(answer, EOFError) or (device and not isinstance(answer, TimeoutError))
        ending = WorkerDiedError(end(pid, _CLOSE_GRACE if exits else 0))
    lines = log.read_text(errors="replace").splitlines(keepends=True)
    log.unlink()
    output = "".join(line for line in lines if not _NOISE.match(line)).strip()[-_LONGEST_LOG:]
    if not opened:
        raise ToolError(f"the export could not open its device ({ending}):\n{tail(output)}")
    if isinstance(answer, Refusal):
        raise ToolError(answer.message)
    return ending if isinstance(answer, EOFError) else answer, output


def _crash(death: WorkerDiedError, output: str) -> ExportError:
    """Returns the error of an export that died. Raises ToolError if the machine is at fault."""
    if death.killed:
        raise ToolError(f"an export was killed ({death}). Is memory short?")
    if fault := machine_fault(output):
        raise ToolError(f"this machine failed during an export, which died of {death}: {fault}")
    words = next((line for line in output.splitlines() if "Check failed" in line or "what()" in line), "")
    message = f"the export died of {death}" + (f": {words.partition('] ')[2] or words}" if words else "")
    return ExportError(message, tail(output, 50), step=0)
