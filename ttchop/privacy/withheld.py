"""Puts a mark in the place of text that stays on the machine. Equal texts get equal marks."""

import re

from ttchop.privacy.constants import is_torch_word
from ttchop.records.cause import normalize_message
from ttchop_cache import digest

_MARK = re.compile(r"\[withheld [g-v]{8}\]")
# In letters, as digits would count as noise where two messages are compared.
_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")
_ERROR_HEAD = re.compile(
    r"[\w.]+(?:Error|Exception|Exit)(?=:|$)|the export (?:died of \w+|gave no answer in \S+ s)"
)
_QUOTED_VALUES = re.compile(r"(?<=the first is )\S+, not \S+?(?=[.;,]?(?:\s|$))")
_READ = re.compile(r"_local_scalar_dense\.default\((%\d+)")
_TRUTH_VALUE = re.compile(r"^(?:# )?(%\d+) (?:= .* )?: bool\[", re.M)
_STRING = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\\n])*)\1""")
_LONG_NUMBER = re.compile(r"(?<![\w.])(?:\d*\.\d{3,}|\d{2,}\.\d{2,}|\d{6,})")


def mark(text: str) -> str:
    """Returns the mark of a text. That of a mark is the mark itself."""
    if _MARK.fullmatch(text):
        return text
    return f"[withheld {digest(text.encode(errors='surrogatepass'))[:8].translate(_LETTERS)}]"


def has_mark(text: str) -> bool:
    return _MARK.search(text) is not None


def error_mark(message: str) -> str:
    """Returns an error's type with a mark for its text, which is the same for all errors of one cause."""
    head = _ERROR_HEAD.match(message)
    rest = message[head.end() :].removeprefix(": ") if head else message
    return ": ".join(filter(None, [head and head[0], rest and mark(normalize_message(rest))]))


def without_quoted_values(message: str) -> str:
    """Returns a mismatch's message with N for each value that it quotes. A NaN or an infinity stays."""
    return _QUOTED_VALUES.sub(lambda found: normalize_message(found[0]), message)


def reads_numbers(listing: str) -> bool:
    """Returns whether a listing of ATen calls has one that takes a number out of a tensor."""
    truth_values = set(_TRUTH_VALUE.findall(listing))
    return not truth_values.issuperset(_READ.findall(listing))


def without_text(code: str) -> str:
    """Returns code with an ellipsis in each string that is no word of torch's."""

    def shown(found: re.Match[str]) -> str:
        return found[0] if is_torch_word(found[2]) else f"{found[1]}…{found[1]}"

    return _STRING.sub(shown, code)


def without_literals(code: str) -> str:
    """Returns code without such text, and with an ellipsis for each long number."""
    return _LONG_NUMBER.sub("…", without_text(code))
