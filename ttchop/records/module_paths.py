"""Paths in a model's module tree, such as encoder.layer.0."""


def is_within(path: str, ancestor: str) -> bool:
    return ancestor in (ROOT, path) or path.startswith(ancestor + ".")


def relative_path(path: str, base: str) -> str:
    """`path` as seen from `base`: "" is itself, "a.b" is below it, and "/a.b" lies outside."""
    if path == base:
        return ""
    if not is_within(path, base):
        return "/" + path
    return path if base == ROOT else path[len(base) + 1 :]


def absolute_path(relative: str, base: str) -> str:
    if relative.startswith("/"):
        return relative[1:]
    if not relative:
        return base
    return relative if base == ROOT else f"{base}.{relative}"


ROOT = "full_model"
