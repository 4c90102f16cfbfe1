"""What the two kinds of model worker share: the request loop, and a process of its own for each export."""

import re
import secrets
import socket
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from ttchop.errors import InputError, ToolError, TtchopError
from ttchop.frontends import messages
from ttchop.frontends.messages import Answer, Exported, Refusal, Subgraph
from ttchop.ir.worker import mlir
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.own_code import PACKAGE
from ttchop.records.capture import Capture
from ttchop.records.export import Export, ExportError
from ttchop.records.manifest import Manifest
from ttchop.workers.channel import Channel
from ttchop.workers.process import WorkerDiedError, tail
from ttchop.workers.server import end, fork
from ttchop_cache import digest

# torch-xla's remarks on each cut that we make, and what a crash says of our own frames and of libraries
_NOISE = re.compile(f'Unexpected Execution Analysis|Extension modules: |  File "{re.escape(PACKAGE)}/')
_LONGEST_LOG = 1024**2
_OPEN_TIMEOUT, _CLOSE_GRACE = 600.0, 30.0


class LoadedModel(Protocol):
    """A loaded model."""

    capture: Capture

    def answer(self, request: messages.Request) -> object: ...


class ExportDevice(Protocol):
    """A device that an export's process holds while it works."""

    def open(self, folder: Path) -> None: ...

    def close(self) -> None: ...


def serve_requests(
    channel: Channel, load: Callable[[messages.Load], LoadedModel], read: Callable[[], Manifest] = Manifest
) -> None:
    holder: LoadedModel | None = None
    while True:
        request = channel.receive(messages.Request if holder else messages.Load)
        try:
            answer: object
            if holder is None:
                holder = load(request)
                answer = holder.capture
            else:
                answer = (
                    _cut(request) if isinstance(request, messages.MakeSubgraph) else holder.answer(request)
                )
            channel.send(Answer(msgspec.msgpack.encode(answer)))
        except TtchopError as error:
            text = str(error).encode(errors="backslashreplace").decode()
            channel.send(Refusal(text, isinstance(error, InputError), read()))
        except Exception:
            channel.send(Refusal(f"a fault in ttchop itself:\n{traceback.format_exc()}", False, read()))


def _cut(request: messages.MakeSubgraph) -> Subgraph:
    blobs: dict[str, bytes] = {}
    splitter = Splitter(read_graphs(mlir.parse(request.text))["main"], blobs)
    chosen = [op for op in splitter.graph.ops if mlir.line_of(op.location) in request.lines]
    program = splitter.program(splitter.part(chosen))
    return Subgraph(program, blobs[program.text])


def export_in_subprocess(
    work: Callable[[], Exported], scratch: Path, timeout: float, card: ExportDevice | None = None
) -> Exported:
    """A crash or a hang in `work` is that export's result. One in opening the card is not."""

    def child() -> None:
        ours.close()
        if card:
            card.open(Path(folder))
        Channel(theirs).send(True)
        try:
            Channel(theirs).send(work())
        except Exception:
            Channel(theirs).send(Refusal(traceback.format_exc(), False))
        if card:
            card.close()

    log = scratch / f"export-{secrets.token_hex(8)}.log"
    ours, theirs = socket.socketpair()
    opened = False
    with ours, tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        with theirs:
            pid = fork(child, str(log))
        answer: Exported | Refusal | EOFError | TimeoutError
        try:
            opened = Channel(ours).receive(bool, _OPEN_TIMEOUT)
            answer = Channel(ours).receive(Exported | Refusal, timeout)
        except (EOFError, TimeoutError) as silence:
            answer = silence
        exits = isinstance(answer, EOFError) or (card and not isinstance(answer, TimeoutError))
        ending = WorkerDiedError(end(pid, _CLOSE_GRACE if exits else 0))
    lines = log.read_text(errors="replace").splitlines(keepends=True)
    log.unlink()
    output = "".join(line for line in lines if not _NOISE.match(line)).strip()[-_LONGEST_LOG:]
    if not opened:
        raise ToolError(f"the export could not open its device ({ending}):\n{tail(output)}")
    if isinstance(answer, Refusal):
        raise ToolError(f"a fault in ttchop's export:\n{answer.message}")
    if isinstance(answer, TimeoutError):
        error = ExportError(f"the export gave no answer in {timeout:g} s", tail(output, 50), 0, "timeout")
        answer = Exported(Export(error=error))
    elif isinstance(answer, EOFError):
        if ending.killed:
            raise ToolError(f"an export was killed ({ending}). Is memory short?")
        words = next((line for line in output.splitlines() if "Check failed" in line or "what()" in line), "")
        message = f"the export died of {ending}" + (f": {words.partition('] ')[2] or words}" if words else "")
        answer = Exported(Export(error=ExportError(message, tail(output, 50), 0)))
    if not output:
        return answer
    name = digest(output.encode())
    return replace(
        answer, export=replace(answer.export, log=name), blobs=answer.blobs | {name: output.encode()}
    )
