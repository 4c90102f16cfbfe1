"""As tt-xla's package of this name. On a machine with stand-in cards, it also makes the CPU the device TT."""

import os

import torch
import torch_xla.runtime
import tt_torch  # noqa: F401

torch._dynamo.config.inline_inbuilt_nn_modules = False

if "STAND_IN_MACHINE" in os.environ:
    from sitecustomize import note, on

    from ttchop.targets.pjrt.worker import plugin

    def open_card(library):
        if on("export-cannot-open"):
            os.abort()
        note("export-open")
        torch_xla.runtime.set_device_type("CPU")

    plugin.preload = open_card
    plugin.shut_down = lambda target: note("export-close")
