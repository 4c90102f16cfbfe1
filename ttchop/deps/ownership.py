"""Tells whose a file is: the user's, a library's, torch's, Python's or ttchop's."""

import os
import site
import sysconfig
from functools import cache
from typing import Literal

from ttchop.own_code import PACKAGE
from ttchop.text import escape_bytes

Owner = Literal["user", "library", "torch", "python", "ttchop"]

_TORCH = ("torch", "torch_xla", "torchgen", "functorch", "tt_torch")
OWN_TT_TORCH = os.path.join(
    PACKAGE, "own_tt_torch", "worker", ""
)  # models call it, so it counts as a library


def _roots(*folders: str) -> tuple[str, ...]:
    """Returns the folders as path prefixes, both as given and with links resolved."""
    return tuple({form(folder) + os.sep: None for folder in folders for form in (str, os.path.realpath)})


SITE_ROOTS = _roots(*site.getsitepackages(), site.getusersitepackages())
_PYTHON_ROOTS = _roots(sysconfig.get_path("stdlib"))
_SYSTEM_ROOTS = _roots(
    *("/bin", "/sbin", "/lib", "/lib64", "/etc", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64"),
    *("/usr/share", "/usr/local/lib", sysconfig.get_config_var("LIBDIR") or "/lib"),
)


def is_system(path: str) -> bool:
    """Returns whether a path is among the system's programs, libraries and settings."""
    return (path + os.sep).startswith(_SYSTEM_ROOTS)


def site_relative(path: str) -> str | None:
    """Returns a path relative to site-packages, or None if it lies elsewhere."""
    if path.startswith(OWN_TT_TORCH):  # an editable install has it elsewhere
        return os.path.relpath(path, os.path.dirname(PACKAGE))
    return next((path[len(root) :] for root in SITE_ROOTS if path.startswith(root)), None)


@cache
def owner(path: str) -> Owner:
    """Returns whose file this is. An editable install, or a folder on PYTHONPATH, is the user's."""
    if (path + os.sep).startswith(OWN_TT_TORCH):
        return "library"
    if path.startswith(PACKAGE + os.sep) or f"{os.sep}ttchop_cache{os.sep}" in path:
        return "ttchop"
    inside = site_relative(path + os.sep)
    if inside is not None:
        return "torch" if inside.partition(os.sep)[0] in _TORCH else "library"
    if path.startswith("<frozen") or (path + os.sep).startswith(_PYTHON_ROOTS):
        return "python"
    return "library" if path.startswith("<") else "user"  # <string> is generated code


def display(path: str, folder: str) -> str:
    """Returns a path as reports show it: from site-packages for a library, else from `folder`, if any."""
    path, folder = escape_bytes(path), escape_bytes(folder)
    if path.startswith("<"):
        return path
    return site_relative(path) or (os.path.relpath(path, folder) if folder else path)
