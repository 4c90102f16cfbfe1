"""The notes on a result's limits, which every report shows."""

from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.results.visit import TestedGraph, Visit
from ttchop.records.capture import Capture
from ttchop.records.compile_options import option_notes
from ttchop.records.verdict import Verdict, toolchain_notes


def notes_of(build: ModelBuild, capture: Capture, visits: list[Visit]) -> tuple[str, ...]:
    """Returns what the options, the capture, the exports and the verdicts give cause for, each note once."""
    notes = list(option_notes(build.spec.options.compile_options, capture.settings.compile_options))
    if names := ", ".join(build.target.variables):
        notes.append(f"The tests got the variables that the model sets, which a replay needs too: {names}.")
    notes += [*capture.notes, *(note for visit in visits for note in visit.export.notes)]
    if capture.sharding and build.spec.options.module:
        notes.append(
            "With --module, every chip has the module's inputs whole. Within the model they may be split."
        )
    verdicts = [one for visit in visits for tested in visit.graphs for one in tested.verdicts if one]
    whole = [tested.verdict for visit in visits if visit.call.caller is None for tested in visit.graphs]
    notes += [*toolchain_notes(verdicts, list(filter(None, whole))), _miscount_note(verdicts)]
    notes += [_float16_note(build, tested) for visit in visits for tested in visit.graphs]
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


def _float16_note(build: ModelBuild, tested: TestedGraph) -> str:
    """Says that a graph has float16, if the `ttnn` wheel has run any of its programs."""
    simulated = build.target.ttnn and build.target.info.simulates
    if not (simulated or any(verdict and verdict.wheel for verdict in tested.verdicts)):
        return ""
    programs = [tested.graph.program, *(op.program for op in tested.graph.ops)]
    if all(tensor.dtype != "f16" for program in programs for tensor in (*program.inputs, *program.outputs)):
        return ""
    return "The ttnn wheel has no float16. It ran such tensors as bfloat16, as Tenstorrent's compiler would."


def _miscount_note(verdicts: list[Verdict]) -> str:
    """Says that a card ran a program which the memory account calls too large."""
    if any(one.stage == "ran" and one.memory and one.memory.too_large for one in verdicts):
        return "The card ran a program that ttchop counts as too large for it. The count is wrong: report it."
    return ""
