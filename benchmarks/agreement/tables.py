"""Writes the results as Markdown: each entry, then the counts by kind, then the totals."""

from collections import Counter
from typing import NamedTuple, get_args

from benchmarks.agreement.judge import Judgement, Outcome, card_result
from ttchop.compat.xla_config import Fields
from ttchop.text import one_line

_OUTCOMES = get_args(Outcome)
_LONGEST_CELL = 200


class Row(NamedTuple):
    """One entry's two results."""

    name: str
    card: Fields
    judgement: Judgement


def as_markdown(rows: list[Row]) -> str:
    """Returns the two tables and a line of totals."""
    rows = sorted(rows, key=lambda row: _OUTCOMES.index(row.judgement.outcome))
    entries = [
        (name, outcome, card_result(card), said, card.reason if card.fails else "", detail)
        for name, card, (outcome, said, detail) in rows
    ]
    kinds = Counter(entry[1:4] for entry in entries)
    outcomes = Counter(row.judgement.outcome for row in rows)
    totals = ", ".join(f"{outcome} {outcomes[outcome]}" for outcome in _OUTCOMES)
    return "\n\n".join(
        [
            _table(("Entry", "Outcome", "Card", "ttchop", "The card's reason", "ttchop's reason"), entries),
            _table(("Outcome", "Card", "ttchop", "Entries"), [(*key, str(n)) for key, n in kinds.items()]),
            f"Of {len(rows)} entries, {sum(row.card.fails for row in rows)} fail on the card: {totals}.",
        ]
    )


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = [[one_line(cell, _LONGEST_CELL).replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
