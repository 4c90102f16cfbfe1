"""Normalizes error messages, so that two failures with one cause compare as equal."""

import re

_NOISE = [
    (re.compile(r"loc\((?:[^()]|\([^()]*\))*\):?"), ""),
    (re.compile(r"(?<![\w.])/(?:[\w.+@-]+/)+"), ""),  # folders, temporary or not
    (re.compile(r"\b0x[0-9a-fA-F]{4,}\b|\b(?=[a-f]*\d)[0-9a-f]{12,}\b"), "N"),
    (re.compile(r"(?<=[<\[])(?:(?:\d+|\?)x)+"), ""),  # the shape in a tensor type
    (re.compile(r"(?<![A-Za-z\d])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"), "N"),  # but not the 32 of f32
    (re.compile(r"N(?:\s*[,x]\s*(?:N|\d+))+"), "N"),
    (re.compile(r"\s+"), " "),
]


def normalize_message(message: str) -> str:
    """Returns a message without what varies between layers and runs: sizes, ids, addresses and folders."""
    for pattern, replacement in _NOISE:
        message = pattern.sub(replacement, message)
    return message.strip()
