"""The notes on a result's limits, which every report shows."""

from ttchop.engine.model_build import ModelBuild
from ttchop.engine.visit import TestedGraph, Visit
from ttchop.records.capture import Capture
from ttchop.records.compile_options import option_notes
from ttchop.records.verdict import own_ops_note
from ttchop_cache import format_size


def notes_of(build: ModelBuild, capture: Capture, visits: list[Visit]) -> tuple[str, ...]:
    """Returns what the options, the capture, the exports and the verdicts give cause for, each note once."""
    notes = list(option_notes(build.spec.options.compile_options, capture.settings.compile_options))
    if names := ", ".join(build.target.variables):
        notes.append(f"The tests got the variables that the model sets, which a replay needs too: {names}.")
    notes += [*capture.notes, *(note for visit in visits for note in visit.export.notes)]
    verdicts = [one for visit in visits for tested in visit.graphs for one in tested.verdicts if one]
    notes += [own_ops_note(verdicts), *(_weights_note(visit) for visit in visits if visit.above is None)]
    notes += [_wrong_call_note(visit, tested) for visit in visits for tested in visit.graphs]
    return tuple(dict.fromkeys(filter(None, notes)))


def _wrong_call_note(visit: Visit, tested: TestedGraph) -> str:
    """Warns of a call that is wrong on real activations, in a graph whose results match all the same."""
    found = tested.verdict and not tested.verdict.kind and tested.verdict.divergence
    if not found:
        return ""
    origin = visit.origin(tested.op_at(found.source_line)[1])
    place = f"{origin.module} at {origin.source}" if origin.source else origin.module
    return f"In {place}, {found.call} is wrong on the model's activations. The results match all the same."


def _weights_note(visit: Visit) -> str:
    """Warns if a call's graphs fit one by one, and their weights would not fit together."""
    forward = [tested.verdict for tested in visit.graphs if not tested.graph.backward]
    accounts = [verdict.memory for verdict in forward if verdict and verdict.memory]
    weights = sum(memory.weights_bytes for memory in accounts)
    if not accounts or weights <= accounts[0].usable_bytes or any(memory.too_large for memory in accounts):
        return ""
    return (
        f"Each of the {len(accounts)} graphs of {visit.call.path} fits alone, but their weights add up to"
        f" {format_size(weights)}. Unless they share weights, the model does not fit the chip."
    )
