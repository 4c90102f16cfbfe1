"""Lists a store's runs by their summaries, without decoding any run."""

import msgspec

from ttchop.records.run_summary import RunSummary
from ttchop_cache import Store

__all__ = ["RunSummary", "list_runs"]


def list_runs(store: Store) -> list[RunSummary]:
    """Returns the store's runs, newest first. One with an unreadable summary is last, with only its id."""
    decoder = msgspec.json.Decoder(RunSummary)
    summaries = []
    for info in store.runs():
        try:
            summaries.append(msgspec.structs.replace(decoder.decode(info.label), id=info.id))
        except msgspec.DecodeError:
            summaries.append(RunSummary(id=info.id, created="", subject=""))
    return sorted(summaries, key=lambda summary: (summary.created, summary.id), reverse=True)
