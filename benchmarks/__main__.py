"""Time builds against the peer, fit against compile, and further machines. Exits 1 on a missed target."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from benchmarks import large
from benchmarks.large import machines
from benchmarks.subject import (
    ROOT,
    BenchmarkError,
    Subject,
    Timed,
    stop_residents,
    timed,
    with_residents,
    workspace,
)
from benchmarks.table import Samples, print_table

TUNED, UNTUNED = ("bert", "llama", "swin", "conformer"), ("qwen3", "whisper")
SCALED = "llama"  # it is also built with 2 of its 32 layers
# Each model's file has a line with the comment "the edit" and one of these.
PLACES = ("inside every layer", "after the layers")
_API_BUILD = """
import dataclasses, json
from ttchop import api

run = api.build("model.py", target="mock", depth="fit", cache_dir="store")
print(json.dumps({"passed": run.passed, "evidence": run.evidence, "work": dataclasses.asdict(run.work)}))
"""
WAYS: dict[str, Callable[[Subject], Timed]] = {
    "command": lambda subject: subject.build("fit", with_residents()),
    "API": lambda subject: timed([sys.executable, "-c", _API_BUILD], subject.folder, with_residents()),
}
TARGETS = {
    **{f"Edit {place}, to the end ÷ peer, {way}": 0.4 for place in PLACES for way in WAYS},
    **{f"Edit {place}, to its verdict ÷ peer": 0.15 for place in PLACES},
    **{f"Cold ÷ peer, {way}": 1.0 for way in WAYS},
    **{f"Cold at 32 layers ÷ at 2, {way}": 1.5 for way in WAYS},
    "Peak memory less the weights, GB": 2,
}


def build(subject: Subject, way: str, case: str) -> Timed:
    """Builds a model, which must pass after an export and a test, and prints what that took."""
    done = WAYS[way](subject)
    result, work = done.result, done.result["work"]
    if not (result["passed"] and result["evidence"] == "fits"):
        raise BenchmarkError(f"{case}: the model did not pass through the {way}")
    if not (work["captured"] and work["modules_exported"] and work["ops_tested"]):
        raise BenchmarkError(f"{case}: the build had too little to do: {work}")
    counts = f"{work['calls_traced']} calls traced, {work['calls_linked']} linked, {work['ops_tested']} tests"
    print(f"{subject.folder.name}, {way}, {case}: {done.seconds:.1f} s, {counts}", file=sys.stderr)
    return done


def cold(subject: Subject, way: str) -> float:
    """Returns the time of a build that finds no store and no residents. It leaves both behind."""
    stop_residents()
    subject.forget()
    return build(subject, way, "cold").seconds


def edit(subject: Subject, place: str) -> None:
    """Raises the constant on a marked line, which gives the model an op that no build has seen."""
    pattern = rf"\d+(?=  # the edit {place}$)"
    text, edits = re.subn(pattern, lambda old: str(int(old[0]) + 1), subject.file.read_text(), flags=re.M)
    if edits != 1:
        raise BenchmarkError(f"the model has {edits} lines that are marked for the edit {place}")
    subject.file.write_text(text)


def first_verdict(done: Timed) -> float:
    """Returns the seconds until the command said that the edited module had passed."""
    for seconds, line in done.progress:
        if re.match(r"edited \S+, alone: passed", line):
            return seconds
    raise BenchmarkError("the command gave no verdict of the edited module")


def measure(work: Path, name: str, rounds: int) -> Samples:
    """Returns one model's figures. Each time is divided by a peer from just before, so drift cancels."""
    source = (ROOT / f"benchmarks/models/{name}.py").read_text()
    subject = Subject(work / name, source)
    shallow = Subject(work / f"{name}-2", source.replace("layers=32", "layers=2")) if name == SCALED else None
    found: Samples = defaultdict(list)
    # This build is not timed. It also reads the toolchain from disk, and builds the firmware on a first run.
    peak = subject.cold("fit", memory=True).peak_bytes
    for _ in range(rounds):
        for way in WAYS:
            peer = subject.script("peer.py")
            found["Peer, s"].append(peer.seconds)
            few = cold(shallow, way) if shallow else None
            seconds = cold(subject, way)
            found[f"Cold, {way}, s"].append(seconds)
            found[f"Cold ÷ peer, {way}"].append(seconds / peer.seconds)
            if few:
                found[f"Cold at 32 layers ÷ at 2, {way}"].append(seconds / few)
            for place in PLACES:
                edit(subject, place)
                done = build(subject, way, f"edit {place}")
                found[f"Edit {place}, to the end, {way}, s"].append(done.seconds)
                found[f"Edit {place}, to the end ÷ peer, {way}"].append(done.seconds / peer.seconds)
                if way == "command":  # the API says nothing until the end
                    found[f"Edit {place}, to its verdict, s"].append(first := first_verdict(done))
                    found[f"Edit {place}, to its verdict ÷ peer"].append(first / peer.seconds)
    found["Peak memory, GB"].append(peak / 1e9)
    found["Peak memory less the weights, GB"].append((peak - int(peer.output)) / 1e9)
    return found


def against_the_peer(work: Path, names: list[str], rounds: int) -> bool:
    """Prints the table of these models. Returns whether each gave figures that meet the targets."""
    columns = {}
    for name in names:
        try:
            columns[name] = measure(work, name, rounds)
        except BenchmarkError as error:
            print(f"{name} has no figures: {error}", file=sys.stderr)
        stop_residents()
    return print_table(columns, TARGETS) and len(columns) == len(names)


def of_real_size(work: Path, names: list[str], rounds: int) -> bool:
    """Does the same for the large models."""
    cases = {f"{name}, {case}": flags for name in names for case, flags in large.CASES[name].items()}
    rows = {}
    for case, arguments in cases.items():
        try:
            verdict, figures = large.measure(work, arguments, rounds)
            rows[f"{case}: `{verdict}`"] = figures
        except BenchmarkError as error:
            print(f"{case} has no figures: {error}", file=sys.stderr)
    return print_table(rows, large.TARGETS, turned=True) and len(rows) == len(cases)


def on_several_chips(work: Path, names: list[str], rounds: int) -> bool:
    """Does the same for the model that is sharded."""
    try:
        return print_table(machines.measure(work, rounds), machines.TARGETS, turned=True)
    except BenchmarkError as error:
        print(f"{names[0]} has no figures: {error}", file=sys.stderr)
        return False


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    usual = [*TUNED, *large.CASES, machines.NAME]
    parser.add_argument(
        "--only",
        action="append",
        choices=[*usual, *UNTUNED],
        help=f"may be repeated. Default: {', '.join(usual)}",
    )
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 10), metavar="N", help="default: 1")
    given = parser.parse_args()

    names = dict.fromkeys(given.only or usual)
    tables = {
        against_the_peer: [name for name in names if name in (*TUNED, *UNTUNED)],
        of_real_size: [name for name in names if name in large.CASES],
        on_several_chips: [name for name in names if name == machines.NAME],
    }
    with workspace() as work:
        met = [table(work, chosen, given.rounds) for table, chosen in tables.items() if chosen]
    sys.exit(not all(met))


main()
