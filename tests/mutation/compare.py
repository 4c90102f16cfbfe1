"""Mutates real models, and compares each export from a warm store with one whole trace from no store.

`python -m tests.mutation.compare COUNT [SEED [MODEL]...]` prints each difference, and exits with 1 if there
is any. It only exports, since a verdict is stored under its program's text.
"""

import difflib
import itertools
import json
import os
import random
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from tests.mutation.mutations import WEIGHTS, Mutant
from tests.mutation.subjects import SUBJECTS
from ttchop.config.residents import residents_folder
from ttchop.engine.context.model_build import start_build
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Settings
from ttchop.engine.context.state import BuildState
from ttchop.engine.context.work_log import RunWork
from ttchop.engine.walk.loading import captured_model
from ttchop.errors import InputError
from ttchop.records.options import ModelSpec, Options
from ttchop.workers.registry import Registry
from ttchop_cache import Store

_IN_A_ROW = 20  # mutations that build on each other, before the next model's turn
_SHOWN_LINES = 24


class Outcome(NamedTuple):
    """What one mutation showed."""

    model: str
    mutation: str
    reused: int  # exports that the warm build took from the store
    linked: int  # calls that it linked
    difference: str  # empty if there is none


def _runs(folder):
    """Returns whether a model's forward pass works on the CPU."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            found = runpy.run_path(str(folder / "model.py"))
            return found["load_model"]().eval()(found["get_inputs"]()) is not None
    except Exception:
        return False


def _mutated(history, chance, folder):
    """Returns a mutation's name and a working version. At times that is an earlier one, as after an undo."""
    if len(history) > 2 and chance.random() < 0.1:
        return "undo", chance.choice(history[:-1])
    while True:
        (mutate,), mutant = chance.choices(list(WEIGHTS), list(WEIGHTS.values())), Mutant(history[-1], chance)
        try:
            mutate(mutant)
        except IndexError:
            continue
        mutant.version().write(folder)
        if mutant.version() != history[-1] and _runs(folder):
            return mutate.__name__, mutant.version()


def _export(session, folder, paths, no_link=False):
    """Returns the lines of the exports of a model and of its module at the last path, and the work done.

    There are no lines if the model fails on the CPU.
    """
    file, options = folder / "model.py", Options(target="mock", depth="compile", no_link=no_link)
    spec = ModelSpec(model=f"{file}::load_model", inputs=f"{file}::get_inputs", options=options)
    lines, state = [], BuildState()
    session.work = RunWork()  # or what an earlier build made would count as new work
    with suppress(InputError), captured_model(start_build(session, spec, state)) as model:
        for index, call in enumerate(model.capture.calls):
            if call.caller is None or call.path in paths:
                export = model.exports.export(index).export
                if call.path not in paths[:-1]:
                    lines += [f"the export of {call.path}", *_lines(export, session.store)]
    return lines, state.work


def _lines(export, store):
    if export.error:
        yield f"error: {export.error.message.splitlines()[0]}"
    for graph in export.graphs:
        yield from store.get_blob(graph.program.text).decode().splitlines()
    yield from (f"{one.torch_op} fell back" for one in export.fallbacks)


def _diff(old, new, *names):
    lines = difflib.unified_diff(old, new, *names, lineterm="", n=1)
    return [line[:200] for line in itertools.islice(lines, _SHOWN_LINES)]


def outcomes(home, seed, models):
    """Yields the outcomes of an endless series of mutations. The models take turns, each from its start."""
    chance = random.Random(seed)
    with (
        Store(home / "warm") as kept,
        Store(home / "cold") as unused,
        Session(kept) as warm,
        Session(unused, Settings(use_cache=False)) as cold,
    ):
        for name in itertools.cycle(models):
            (subject, paths), folder = SUBJECTS[name], home / name
            history = [subject()]
            history[0].write(folder)
            assert _export(warm, folder, paths)[0], f"{name} does not run"
            for _ in range(_IN_A_ROW):
                mutation, version = _mutated(history, chance, home / "trial")
                version.write(folder)
                got, work = _export(warm, folder, paths)
                whole, _ = _export(cold, folder, paths[-1:], no_link=True)
                if not (got or whole):  # it works on some random inputs, and not on the build's
                    continue
                difference = []
                if got != whole:
                    linked, _ = _export(cold, folder, paths[-1:])
                    difference += _diff(history[-1].lines(), version.lines(), "before", "mutated")
                    difference += _diff(linked, got, "cold", "warm") + _diff(whole, linked, "whole", "linked")
                    version.write(home / f"differs/{len(list(home.glob('differs/*')))}")
                history.append(version)
                yield Outcome(name, mutation, work.modules_reused, work.calls_linked, "\n".join(difference))


def main(count, seed="0", *models):
    home, totals = Path(tempfile.mkdtemp(prefix="mutations-")), Counter()
    print(f"The stores, and each model that differs, are kept in {home}")
    os.environ |= {"TTCHOP_SERVER": "1", "TTCHOP_SERVER_DIR": str(home)}
    try:
        with closing(outcomes(home, int(seed), models or SUBJECTS)) as series:
            for one in itertools.islice(series, int(count)):
                totals.update(mutations=1, reusing=int(one.reused > 0), linking=int(one.linked > 0))
                totals.update(differing=int(one.difference != ""))
                print(f"{one.model}, {one.mutation}: {json.dumps(totals)}", flush=True)
                if one.difference:
                    print(one.difference)
    finally:
        Registry(residents_folder()).stop()
    return totals["differing"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
