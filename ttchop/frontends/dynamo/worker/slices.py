"""Raises the bounds of slices that reach past the start of an axis. PyTorch takes them, and torch-xla not."""

from typing import Any


def clamp_bound(bound: Any, size: Any) -> Any:
    """Returns a slice's bound, raised to `-size` if both are plain numbers."""
    return max(bound, -size) if type(bound) is int and type(size) is int else bound


def clamp_key(key: Any, shape: tuple[Any, ...]) -> Any:
    """Returns the key of `tensor[key]` with its slices clamped. One with an ellipsis is left alone."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(part is Ellipsis for part in parts):
        return key
    sizes, clamped = iter(shape), []
    for part in parts:
        size = None if part is None else next(sizes, None)
        if isinstance(part, slice):
            part = slice(clamp_bound(part.start, size), clamp_bound(part.stop, size), part.step)
        elif not (part is None or type(part) is int):
            sizes = iter(())  # a mask may stand for several axes
        clamped.append(part)
    return tuple(clamped) if isinstance(key, tuple) else clamped[0]
