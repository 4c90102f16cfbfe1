"""Takes this machine's folders out of text that is to be sent to others. They can name the user."""

import re

# A path in quotes or from a traceback may hold spaces. One after a word, a colon or a dot is no path of ours.
_PATH = re.compile(
    r"""(?<=["'])/[^"'\n]*/[^"'\n/]*(?=["'])|(?<![\w.:/*<>)\]}…-])/(?:[^\s"'/:,;()<>]+/)+[^\s"'/:,;()<>]*"""
)
# From these on, a path is the same on every machine, and tells a maintainer where to look.
_SHARED = re.compile(
    r"/(?:site|dist)-packages/(.*)|/((?:tt_metal|ttnn/(?:cpp|core|api)|lib/(?:Dialect|Conversion))/.*)"
)


def without_local_paths(text: str) -> str:
    """Returns text in which each absolute path is cut to its file's name, or to its place in a package."""
    return _PATH.sub(lambda found: _tail(found[0]), text)


def _tail(path: str) -> str:
    shared = _SHARED.search(path)
    return (shared[1] or shared[2] or "") if shared else path.rstrip("/").rpartition("/")[2]


def name_only(path: str) -> str:
    """Returns a word that may be a path without any folder that lies outside the model's."""
    head, equals, value = path.partition("=")
    if equals and not head.startswith(("/", "..")):
        return f"{head}={name_only(value)}"
    return _tail(path) if path.startswith(("/", "../")) else path
