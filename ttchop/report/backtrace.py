"""Tidies the backtraces in a native diagnostic, for someone else to read."""

import re

# ` --- /home/me/env/libtt.so(+0x3afafd1) [0x7f8485cfafd1]`, as glibc prints a frame.
_FRAME = re.compile(r" --- (?:.*/)?([^/(]+)\(([^()]*)\) \[0x[0-9a-f]+\]")
_PYTHON = re.compile(r"libpython|python[\d.]*$|libjax_common|libc\.so")


def tidy(diagnostic: str) -> str:
    """Returns a diagnostic whose frames lack their load addresses and folders, which can name the user.

    A backtrace ends where it leaves the toolchain, and one that was printed twice is given once.
    """
    lines: list[str] = []
    frames: list[re.Match[str]] = []
    seen: list[tuple[str, ...]] = []
    for line in [*diagnostic.split("\n"), ""]:
        if frame := _FRAME.fullmatch(line):
            frames.append(frame)
            continue
        if line.startswith(" --- ") and line.endswith("..."):  # the diagnostic was cut in this frame
            line = "..."
        if frames:
            stack = _stack(frames)
            shown = tuple(one for one in stack if not one.startswith(" --- ("))  # less the count of the rest
            repeated = any(earlier[: len(shown)] == shown for earlier in seen)
            lines += [" --- (as above)"] if repeated else stack
            seen.append(shown)
            frames = []
        lines.append(line)
    return "\n".join(lines[:-1])


def _stack(frames: list[re.Match[str]]) -> tuple[str, ...]:
    """Returns the lines of one backtrace up to its last frame in the toolchain, then a count of the rest."""
    in_toolchain = [number for number, frame in enumerate(frames, 1) if not _PYTHON.match(frame[1])]
    kept = frames[: max(in_toolchain, default=len(frames))]
    rest = [f" --- ({len(frames) - len(kept)} more, in Python)"] if len(kept) < len(frames) else []
    return (*(f" --- {frame[1]}({frame[2]})" for frame in kept), *rest)
