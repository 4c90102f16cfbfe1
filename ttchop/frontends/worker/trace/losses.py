"""Finds the tensors from which training could start a backward pass, besides those that a module returns."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

Edge = tuple[Any, int]  # a node of autograd's graph, and one of the results of its forward op


def kept_losses(outputs: Sequence[Any]) -> list[Any]:
    """Returns the tensors that the trace made and that are still held, if no gradient would reach them.

    It asks the garbage collector, so it does not matter what holds them. All older objects must be frozen.
    """
    gc.collect()
    held = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        for tensor in held:
            tensor._fix_weakref()  # one that only C++ holds would be emptied once C++ lets go
        made = [one for one in held if one.is_xla and one.grad_fn and not is_fake(one)]
        reached: set[Edge] = set()
        for output in outputs:
            _add_behind(output, reached)
        kept = []
        for tensor in sorted(made, key=lambda one: (-one.grad_fn._sequence_nr(), one.output_nr)):
            if (tensor.grad_fn, tensor.output_nr) not in reached:
                kept.append(tensor)
                _add_behind(tensor, reached)
    return kept


def _add_behind(tensor: Any, reached: set[Edge]) -> None:
    """Adds the edges along which a tensor's gradient flows."""
    pending = [(tensor.grad_fn, tensor.output_nr)]
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in reached:
            reached.add(edge)
            pending += edge[0].next_functions
