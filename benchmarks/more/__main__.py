"""Measure one of the further speed targets, and print a Markdown table. Exits 1 if it is missed."""

import argparse
import sys

from benchmarks.more.fit import measure_fit
from benchmarks.more.growth import measure_growth
from benchmarks.more.no_change import measure_no_change
from benchmarks.more.original import measure_original
from benchmarks.more.suite import measure_suite
from benchmarks.subject import ROOT, Subject, workspace
from benchmarks.table import print_table

OF_EXAMPLES = {
    "no-change": (measure_no_change, ("resnet18", "bert", "llama")),
    "original": (measure_original, ("resnet18", "bert", "llama")),
    "depths": (measure_fit, ("resnet50", "bert")),
}
OF_OWN_MODELS = {"suite": measure_suite, "loops": measure_growth}
TARGETS = {
    "No change ÷ `import torch`": 0.06,
    "No change, 100,000 results stored ÷ none": 1.2,
    "Original's method ÷ cold build, `run`": -4,
    "`fit` ÷ `compile`": 1.5,
    "`run` ÷ `fit`": -10,
    "`-j 2` ÷ `-j 1`": 0.65,
    "4 × the list: capture": 4.4,
    "200 host reads: export ÷ floor": 2,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.more", description=__doc__)
    parser.add_argument("table", choices=[*OF_EXAMPLES, *OF_OWN_MODELS])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N", help="default: 3")
    given = parser.parse_args()

    with workspace() as work:
        if given.table in OF_OWN_MODELS:
            columns = {"Result": OF_OWN_MODELS[given.table](work, given.rounds)}
        else:
            measure, names = OF_EXAMPLES[given.table]
            sources = {name: (ROOT / f"examples/{name}.py").read_text() for name in names}
            columns = {
                name: measure(Subject(work / name, source, "torch-xla"), given.rounds)
                for name, source in sources.items()
            }
    sys.exit(not print_table(columns, TARGETS))


main()
