"""The table of finding kinds. Other code asks it what a kind means, and compares no kind's name."""

from typing import Literal, NamedTuple

from ttchop.records.depths import DEPTHS, ComparisonLevel, Depth, Evidence, weakest

Kind = Literal[
    "unsupported",
    "runtime_error",
    "out_of_memory",
    "crash",
    "timeout",
    "mismatch",
    "cpu_fallback",
    "trace_error",
    "inconclusive",
    "isolated_only",
]


class KindInfo(NamedTuple):
    """What follows from a verdict or a finding of one kind."""

    needs: Evidence | None  # the least evidence that shows it to be gone; None if an export does
    fails: bool = True  # it fails the model
    decided: bool = True  # False if the program is not known to work or to fail
    only_alone: bool = False  # the op fails alone, and a graph that holds it does not
    on_host: bool = False  # the op ran on the host, which --allow-fallback accepts
    stops_export: bool = False  # the module has no graph past this point
    wrong_numbers: bool = False  # the program ran to its end
    lacks_memory: bool = False
    hangs: bool = False  # each try of it takes the whole time limit
    # The rest is for the retry policy (pools/retry.py).
    confirm: Literal["never", "if the worker was used", "always"] = "never"  # on a fresh worker
    harms: Literal["nothing", "the card", "the worker"] = (
        "the worker"  # a harmed worker's card is suspect too
    )
    suspects_toolchain: bool = False  # a broken toolchain gives this for every program


KINDS: dict[Kind, KindInfo] = {
    "unsupported": KindInfo("compiled", harms="nothing", suspects_toolchain=True),
    "runtime_error": KindInfo("ran", confirm="if the worker was used", suspects_toolchain=True),
    "out_of_memory": KindInfo("fits", confirm="always", lacks_memory=True),
    "crash": KindInfo("ran", confirm="always", suspects_toolchain=True),
    "timeout": KindInfo("ran", hangs=True),
    "mismatch": KindInfo("matched", wrong_numbers=True, harms="the card"),
    "cpu_fallback": KindInfo(None, on_host=True),
    "trace_error": KindInfo(None, stops_export=True),
    "inconclusive": KindInfo("ran", fails=False, decided=False),
    "isolated_only": KindInfo("ran", fails=False, only_alone=True),
}
FAILING_KINDS = tuple(kind for kind, info in KINDS.items() if info.fails)


def is_failure(kind: Kind | None, allow_fallback: bool = False) -> bool:
    """Returns whether a verdict or finding of this kind fails the model. A pass has no kind."""
    return kind is not None and KINDS[kind].fails and not (allow_fallback and KINDS[kind].on_host)


def evidence_needed(
    kind: Kind | None, *, shown_at: Depth | None = None, level: ComparisonLevel = "device"
) -> Evidence | None:
    """Returns the least evidence that shows a failure to be gone, or None if a clean export does.

    What is not known of the failure is assumed at its hardest to disprove: without `kind` it may be wrong
    numbers, and without `shown_at`, a depth that is known to show it, it may have come from a kernel.
    """
    if kind is None:
        return "matched"
    needs = KINDS[kind].needs
    if KINDS[kind].wrong_numbers:
        return needs if level == "device" else "export_matched"
    return weakest([needs, DEPTHS[shown_at].evidence]) if needs and shown_at else needs
