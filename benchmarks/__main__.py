"""Measure every speed target, and print a Markdown table. Exits 1 if one is missed."""

import argparse
import os
import platform
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.dynamo import measure_dynamo
from benchmarks.fit import measure_fit
from benchmarks.growth import measure_growth
from benchmarks.subject import HERE, SAMPLED_OPS, TTCHOP, Subject, checked, timed, with_residents
from benchmarks.suite import measure_suite
from ttchop_cache import Store, key_of

# The programs that an edit has to test: the new op and the whole graph. In bfloat16 the edited module also
# converts, which makes its graph a third.
TESTS_OF_AN_EDIT = {"resnet18": 2, "bert": 2, "llama": 3}
MODELS = tuple(TESTS_OF_AN_EDIT)
FIT_MODELS = ("resnet50", "bert")
STORED_RESULTS = 100_000
# Each ratio's bound: at most this, or, if negative, at least its opposite.
TARGETS = {
    "To that module's verdict ÷ floor": 0.35,
    "To the end ÷ floor": 1.3,
    "No change ÷ `import torch`": 0.06,
    "After an edit, to that module's verdict ÷ floor": 0.25,
    "After an edit, to the end ÷ floor": 0.5,
    "Cold build ÷ (floor + plugin), `compile`": 1.2,
    "Cold build ÷ (floor + plugin), `run`": 1.2,
    "Original's method ÷ cold build, `run`": -4,
    "`-j 2` ÷ `-j 1`": 0.65,
    "No change, 100,000 results stored ÷ none": 1.2,
    "`fit` ÷ `compile`": 1.5,
    "`run` ÷ `fit`": -10,
    "4 × the list: capture": 4.4,
    "200 host reads: export ÷ floor": 2,
    "Peak memory less the weights, GB": 3,
    "10 × the layers: programs tested": 1,
    "10 × the layers: own time": 10,
    "10 × the layers: peak memory less the weights": 10,
}
Samples = dict[str, list[float]]


def measure(subject: Subject, repeats: int, tests_of_an_edit: int) -> Samples:
    """Both sides of a ratio are taken within one round, so that the machine's drift cancels."""
    found: Samples = defaultdict(list)
    chance = random.Random(0)
    weights = int(subject.floor().output)
    peak = subject.cold("run", memory=True).peak_bytes  # this also fills the kernel cache
    found["Peak memory less the weights, GB"].append((peak - weights) / 1e9)
    for _ in range(repeats):
        floor, exporting = subject.floor().seconds, subject.floor("--export").seconds
        found["Floor, s"].append(floor)
        for depth in ("run", "compile"):
            cold = subject.cold(depth).seconds
            found[f"Cold build, `{depth}`, s"].append(cold)
            found[f"Cold build ÷ (floor + plugin), `{depth}`"].append(
                cold / (floor + subject.plugin_seconds())
            )
            original = subject.originals_method(depth, exporting, chance)
            found[f"Original's method ÷ cold build, `{depth}`"].append(original / cold)
        importing = timed([sys.executable, "-c", "import torch"], subject.folder).seconds
        unchanged = no_change(subject)
        found["`import torch`, s"].append(importing)
        found["No change, s"].append(unchanged)
        found["No change ÷ `import torch`"].append(unchanged / importing)
        subject.build("fit", environ=with_residents())  # the build before the edit, which leaves them running
        first, whole = subject.after_edit("fit")
        edited = checked(whole, (True, 2, tests_of_an_edit))
        found["After an edit, to that module's verdict, s"].append(first)
        found["After an edit, to the end, s"].append(edited)
        found["After an edit, to that module's verdict ÷ floor"].append(first / floor)
        found["After an edit, to the end ÷ floor"].append(edited / floor)
    return found


def no_change(subject: Subject) -> float:
    return statistics.median(checked(subject.build(), (False, 0, 0)) for _ in range(7))


def full_store(subject: Subject, twin: Subject, repeats: int) -> Samples:
    twin.cold()
    with Store(twin.store) as store:
        for number in range(STORED_RESULTS):
            store.put("verdict", key_of({"filler": str(number)}), random.randbytes(200))
    subject.build()
    ratios = [no_change(twin) / no_change(subject) for _ in range(repeats)]
    return {"No change, 100,000 results stored ÷ none": ratios}


def more_layers(small: Subject, large: Subject, repeats: int) -> Samples:
    """Own time is that of the export and the reports, where no start-up hides how it grows."""

    def own(subject: Subject) -> tuple[float, int]:
        result = subject.cold().result
        return result["seconds"]["export"] + result["seconds"]["report"], result["work"]["ops_tested"]

    def memory(subject: Subject) -> int:
        return subject.cold(memory=True).peak_bytes - int(subject.floor().output)

    pairs = [(own(small), own(large)) for _ in range(repeats)]
    return {
        "10 × the layers: own time": [many[0] / few[0] for few, many in pairs],
        "10 × the layers: programs tested": [many[1] / few[1] for few, many in pairs],
        "10 × the layers: peak memory less the weights": [memory(large) / memory(small)],
    }


def cell(samples: list[float], bound: float | None) -> str:
    if not samples:
        return ""
    middle = statistics.median(samples)
    spread = f" ({min(samples):.3g}–{max(samples):.3g})" if len(set(samples)) > 1 else ""
    missed = bound is not None and (middle > bound if bound > 0 else middle < -bound)
    return f"{middle:.3g}{spread}" + " **missed**" * missed


def table(results: dict[str, Samples]) -> str:
    times = dict.fromkeys(name for found in results.values() for name in found if name not in TARGETS)
    rows = [["Median (range)", "Target", *results], ["---"] * (2 + len(results))]
    for name in (*times, *(name for name in TARGETS if any(name in found for found in results.values()))):
        bound = TARGETS.get(name)
        target = "" if bound is None else f"≤ {bound}" if bound > 0 else f"≥ {-bound}"
        rows.append([name, target, *(cell(found.get(name, []), bound) for found in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", choices=("dynamo", "rebuilds", "fit", "growth", "suite"), help="measure one of the tables"
    )
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(dict.fromkeys(MODELS + FIT_MODELS))}")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    os.environ.setdefault("TTCHOP_KERNEL_DIR", str(HERE.parent / ".pytest_cache/kernels"))
    os.environ["TTCHOP_REMOTE_CACHE"] = ""
    os.environ["TTCHOP_SERVER"] = "0"
    dynamo_results, results, fit_results, growth_results, suite_results = {}, {}, {}, {}, {}

    def chosen(part: str, models: tuple[str, ...]) -> list[str]:
        return [name for name in models if name in (given.models or models) and given.only in (None, part)]

    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        os.environ["TTCHOP_SERVER_DIR"] = work
        stack.callback(timed, [*TTCHOP, "server", "stop"], Path(work))
        for name in chosen("suite", ("small",)):
            print("measuring a suite", file=sys.stderr)
            suite_results[name] = measure_suite(Path(work, "suite"), given.repeats)
        for name in chosen("fit", FIT_MODELS):
            print(f"measuring {name} at each depth", file=sys.stderr)
            source = (HERE.parent / f"examples/{name}.py").read_text()
            fit_results[name] = measure_fit(Subject(Path(work, f"fit-{name}"), source), given.repeats)
        for name in chosen("growth", ("loops",)):
            print("measuring long loops", file=sys.stderr)
            growth_results[name] = measure_growth(Path(work), given.repeats)
        for name in chosen("dynamo", MODELS):
            print(f"measuring {name} under dynamo", file=sys.stderr)
            source = (HERE.parent / f"examples/{name}.py").read_text()
            subject = Subject(Path(work, f"dynamo-{name}"), source, "dynamo")
            dynamo_results[name] = measure_dynamo(subject, given.repeats)
        for name in chosen("rebuilds", MODELS):
            print(f"measuring {name}", file=sys.stderr)
            source = (HERE.parent / f"examples/{name}.py").read_text()
            subject = Subject(Path(work, name), source)
            results[name] = measure(subject, given.repeats, TESTS_OF_AN_EDIT[name])
            if name == "llama":
                results[name] |= full_store(subject, Subject(Path(work, "twin"), source), given.repeats)
                deep = Subject(Path(work, "deep"), source.replace("layers=4", "layers=40"))
                results[name] |= more_layers(subject, deep, given.repeats)
    print(
        text := "\n\n".join(
            table(part)
            for part in (dynamo_results, results, suite_results, fit_results, growth_results)
            if part
        )
    )
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}.", end=" ")
    print(f"{given.repeats} rounds; the original's method samples {SAMPLED_OPS} ops in each.")
    sys.exit(int("missed" in text))


main()
