"""Translates TTNN IR into a Python script of `ttnn` calls. `script.translate` is the way in.

Nothing is dropped or guessed: what the tables lack raises UntranslatableError, which names it. No text of the
IR reaches the script. Names come from the tables, and numbers are parsed and printed anew.
"""


class UntranslatableError(Exception):
    """The IR has something that the translator does not know. The message names it."""
