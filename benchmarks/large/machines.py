"""Llama 70B without weights, on one machine after another: what each costs once the model is exported."""

import shutil
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.large import verdict_of
from benchmarks.subject import TTCHOP, BenchmarkError, stop_residents, timed, with_residents
from benchmarks.table import Samples

NAME = "llama-70b"
TARGETS = {"÷ the first": 0.3, "Peak memory, GB": 3}
_MACHINES = ("lb-blackhole", "qb2-blackhole", "n300-llmbox", "galaxy-wh-6u", "galaxy-bh")
_BUILD = [*TTCHOP, "build", f"hf:{Path(__file__).with_name(NAME)}", "--no-weights", "--depth=fit", "--json"]


def measure(work: Path, rounds: int) -> dict[str, Samples]:
    """Returns the figures by machine and verdict. The first build finds no store and no residents."""

    def build(machine: str, residents: bool) -> tuple[str, float, float]:
        flags = ["--target=mock", f"--machine={machine}", "--dir=out", "--cache-dir=store"]
        environ = with_residents() if residents else None
        done = timed([*_BUILD, *flags], work, environ, memory=not residents, codes=(0, 1))
        if machine != _MACHINES[0] and done.result["work"]["modules_exported"]:
            raise BenchmarkError(f"the model was exported again for {machine}")
        print(f"{NAME} on {machine}: {verdict_of(done)}, {done.seconds:.1f} s", file=sys.stderr)
        return f"{machine}: `{verdict_of(done)}`", done.seconds, done.peak_bytes / 1e9

    def forget() -> None:
        stop_residents()
        shutil.rmtree(work / "store", ignore_errors=True)

    found: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    forget()
    for machine in _MACHINES:  # residents are not the command's children, so memory is measured without
        row, _, peak = build(machine, residents=False)
        found[row]["Peak memory, GB"].append(peak)
    for _ in range(rounds):
        forget()
        builds = [build(machine, residents=True) for machine in _MACHINES]
        for number, (row, seconds, _) in enumerate(builds):
            found[row]["Seconds"].append(seconds)
            if number:
                found[row]["÷ the first"].append(seconds / builds[0][1])
    return found
