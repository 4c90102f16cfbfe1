"""Decides where a module's tensors go that are plain attributes, and not weights or buffers.

`model.to(device)` leaves them on the host, and an op that mixes devices then fails. But a model may move them
itself, its owner may make it on the device, and an inner module may have been given them by the pass.
"""

import inspect
import re
from typing import Literal

from torch import nn

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.trace.call_tensors import is_plain_attribute
from ttchop.records.export import Export
from ttchop.records.module_paths import ROOT

Place = Literal["host", "device"]

MOVED_NOTE = (
    "The model mixes tensors on the device with one that is a plain attribute, which was put on the device"
    " here. `model.to(device)` would leave it on the host, and tracing would fail: make it a buffer."
)
_MIXED_DEVICES = re.compile("XLA tensor|two different devices")  # from torch-xla, and from dynamo


def places_to_try(call: LiveCall, as_on_a_card: bool, moved_with_to: bool) -> tuple[Place, ...]:
    """Returns where a call's plain attributes go. The second place is for a trace that mixed devices.

    With `as_on_a_card`, a whole model first gets what `to` would do, unless it moves itself. With
    `moved_with_to`, that is known to be how it gets to the device.
    """
    if not any(is_plain_attribute(tensor, call) for tensor in tensors_in(call.module)):
        return ("device",)
    if not as_on_a_card or call.path != ROOT or any(map(_has_own_move, call.module.modules())):
        return "device", "host"
    return ("host",) if moved_with_to else ("host", "device")


def mixes_devices(export: Export) -> bool:
    return bool(export.error and _MIXED_DEVICES.search(export.error.message))


def _has_own_move(module: nn.Module) -> bool:
    """Returns whether a module changes what `to` does. transformers' own `to` only checks its arguments."""
    kind = type(module)
    own_to = kind.to is not nn.Module.to and owner(inspect.getfile(inspect.unwrap(kind.to))) == "user"
    return own_to or kind._apply is not nn.Module._apply
