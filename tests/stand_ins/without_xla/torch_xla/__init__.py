"""Stands in for torch-xla where no build of it loads. Its device is the CPU, and so it makes no graph.

All else of an export is real: dynamo, the passes, AOTAutograd, the tracer and what the export depends on.
Each call that would be in a graph is listed as untested, with its module and line. A placeholder holds
ones. A trace's first op counts as a host fallback, as a build with no graph and no finding has no result.
"""

import torch

__version__ = "0"
tracing = False  # for a test's model, in place of `x.is_xla`


class _Native:
    """Each native function does nothing, and gives an empty text."""

    _fallbacks = ("aten::first",)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self if name == "profiler" else lambda *args: ""

    def _get_executed_fallback_ops(self):
        return self._fallbacks

    def _clear_xla_counters(self):
        self._fallbacks = ()

    def _set_allow_execution(self, allowed):
        global tracing
        tracing = not allowed

    def _get_tensors_xla_device_data_node(self, tensors):
        return [], []

    def _xla_custom_call(self, tensors, *args):
        return tensors


_XLAC = _Native()


def device():
    return torch.device("cpu")
