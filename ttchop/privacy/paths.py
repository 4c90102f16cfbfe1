"""Takes this machine's folders out of text that is to be sent to others. They can name the user."""

import re

# A path in quotes or from a traceback may hold spaces. One after a word or a dot is no path of ours, unless
# the word is a compiler's flag. Each branch starts with its slash, which makes a search of IR quick.
_PATH = re.compile(
    r"""/(?:(?<=["']/)[^"'\n]*/[^"'\n/]*(?=["'])"""
    r"""|(?:(?<![\w./*<>)\]}…-]/)|(?<=\s-[BIL]/)|(?<=file:///))(?:[^\s"'/:,;()<>]+/)+[^\s"'/:,;()<>]*)"""
)
# A path that climbs out of the model's folder may name the same folders on its way down.
_CLIMB = re.compile(r"\.(?<![\w./]\.)\./(?:\.\./)*(?=[^\s/]+/)")
# In a word of a command, a subject or a source position. It ends where a function or the next path begins.
_PATH_IN_WORD = re.compile(r"(?:^|(?<=[=:]))(?:/|\.\./)(?:(?!::|:/).)*", re.DOTALL)
# From these on, a path is the same on every machine, and tells a maintainer where to look.
_SHARED = re.compile(
    r"/(?:site|dist)-packages/(.*)|/((?:tt_metal|ttnn/(?:cpp|core|api)|lib/(?:Dialect|Conversion))/.*)"
)


def without_local_paths(text: str, *, keep_places: bool = True) -> str:
    """Returns text with each path from the root cut to its file's name, or to its place in a package."""
    return _PATH.sub(lambda found: _tail(found[0], keep_places), _CLIMB.sub("/", text))


def name_only(word: str) -> str:
    """Returns a word that may hold paths without any folder that lies outside the model's."""
    return _PATH_IN_WORD.sub(lambda found: _tail(found[0], True), word)


def _tail(path: str, keep_places: bool) -> str:
    shared = _SHARED.search(path) if keep_places else None
    return (shared[1] or shared[2] or "") if shared else path.rstrip("/").rpartition("/")[2]
