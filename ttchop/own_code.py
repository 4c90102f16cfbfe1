"""Digests of ttchop's own code. They enter the keys, so a changed step never reuses its old results."""

import os
from functools import cache

from ttchop_cache import digest

PACKAGE = os.path.dirname(os.path.abspath(__file__))


@cache
def code_digest(*folders: str) -> str:
    contents = []
    for folder in folders:
        for name in sorted(os.listdir(os.path.join(PACKAGE, folder))):
            if name.endswith(".py"):
                with open(os.path.join(PACKAGE, folder, name), "rb") as file:
                    contents.append(file.read())
    return digest(b"\0".join(contents))
