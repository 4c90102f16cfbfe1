"""Says where a model's load was when its time ran out."""

from ttchop.own_code import PACKAGE

_MOST_FRAMES = 30


def describe_stuck_load(limit: float, stack: str) -> str:
    """Returns the error of a load that took over `limit` seconds. `stack` has the innermost frame first."""
    frames = [
        line for line in stack.splitlines() if not line.startswith((f'  File "{PACKAGE}/', '  File "<'))
    ]
    if len(frames) > _MOST_FRAMES:  # the outermost are the user's own
        frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = ["  ..."]
    message = f"the load timed out: the model was not loaded and run within the time limit of {limit:g} s"
    place = ["It was at (most recent call last):", *reversed(frames)] if frames else []
    return "\n".join([f"{message}. If it needs longer, raise --load-timeout.", *place])
