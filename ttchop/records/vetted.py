"""What a build has shown to be free of the model's data. Only what is vetted may leave the machine."""

from typing import Literal

# numbers: the constants in programs and calls come from code and settings, and not from a tensor or an input.
# errors:  the errors of exports are in torch's words, and there was no text of the user's for them to quote.
# inputs:  a test ran on seeded values, and not on the model's own.
Subject = Literal["numbers", "errors", "inputs"]
Vetted = tuple[Subject, ...]

OF_A_MODEL: Vetted = ("numbers", "errors")


def vetted(*, numbers: bool = False, errors: bool = False, inputs: bool = False) -> Vetted:
    found: dict[Subject, bool] = {"numbers": numbers, "errors": errors, "inputs": inputs}
    return tuple(subject for subject, holds in found.items() if holds)


def in_both(first: Vetted, second: Vetted) -> Vetted:
    return tuple(subject for subject in first if subject in second)
