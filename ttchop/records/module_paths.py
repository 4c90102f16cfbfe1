"""Paths in a model's module tree, such as encoder.layer.0."""

from typing import NewType

ModulePath = NewType("ModulePath", str)

ROOT = ModulePath("full_model")
_ROOT_ALIASES = ("", "root", "(root)")  # as people type it, and as the original ttchop wrote it


def unaliased(name: str) -> ModulePath:
    """Returns the path that a name stands for, given that no module has this very name."""
    return ROOT if name in _ROOT_ALIASES else ModulePath(name)


def is_within(path: str, ancestor: str) -> bool:
    """Returns whether a module is `ancestor` or lies under it. The original ttchop writes layers[0]."""
    return ancestor in (ROOT, path) or path.startswith((f"{ancestor}.", f"{ancestor}["))


def relative_path(path: ModulePath, base: ModulePath) -> str:
    """Returns `path` as seen from `base`: "" is itself, "a.b" is below it, and "/a.b" lies outside."""
    if path == base:
        return ""
    if base == ROOT:
        return path
    below = path.removeprefix(f"{base}.")
    return below if below != path else f"/{path}"


def absolute_path(relative: str, base: ModulePath) -> ModulePath:
    """Undoes `relative_path`."""
    if relative.startswith("/"):
        return ModulePath(relative[1:])
    if not relative:
        return base
    return ModulePath(relative if base == ROOT else f"{base}.{relative}")


def any_layer(path: str) -> str:
    """Returns a path with * for each part that is a number, as in layers.*.mlp."""
    return ".".join("*" if part.isdigit() else part for part in path.split("."))
