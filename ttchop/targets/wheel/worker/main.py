"""The mock target's worker: one that holds the plugin, or one that runs scripts with the `ttnn` wheel."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.script import translate
from ttchop.targets.pjrt.messages import Broken, OpenDevice
from ttchop.targets.pjrt.worker.main import dependencies, prepare, serve_device
from ttchop.targets.wheel.messages import Opened, OpenWheel, Place, Placed, Untranslated
from ttchop.targets.wheel.worker.runtime import Runtime, StoppedError
from ttchop.workers.channel import Channel

__all__ = ["dependencies", "prepare", "serve"]

# By the type of a request, the function that returns its last answer.
Handlers = dict[type, Callable[[Any, Runtime, Channel], object]]


def serve(channel: Channel) -> None:
    serve_with(channel, Place, {Place: place})


def serve_with(channel: Channel, requests: Any, handlers: Handlers) -> None:
    """Answers jobs until the runner hangs up. `requests` is the union of the handlers' types."""
    opening = channel.receive(OpenDevice | OpenWheel)
    if isinstance(opening, OpenDevice):
        serve_device(channel, opening)
        return
    runtime = Runtime(opening.python, opening.environ, opening.folder)
    while True:
        request = channel.receive(requests)
        try:
            channel.send(handlers[type(request)](request, runtime, channel))
        except UntranslatableError as error:
            channel.send(Untranslated(str(error)))
        except StoppedError as error:
            channel.send(error.stopped)
        except Exception:
            channel.send(Broken(traceback.format_exc()))


def place(request: Place, runtime: Runtime, channel: Channel) -> Placed:
    """Runs a program's script with no values in its large tensors."""
    script = translate(request.ttnn, "allocated")
    runtime.start(script, Path(request.folder), fetch=False)
    channel.send(Opened())
    runtime.finish(script)
    return Placed()
