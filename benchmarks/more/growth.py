"""Models whose forward pass is a long loop, where a cost for each earlier step would show."""

from collections import defaultdict
from pathlib import Path

from benchmarks.subject import Subject
from benchmarks.table import Samples

_MODEL = """import torch


class Step(torch.nn.Module):
    def forward(self, steps):
        return steps[-1].tanh()


class Loop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = Step()

    def forward(self, x):
        steps = [x]
        for _ in range({count}):
            {statement}
        return steps[-1]


load_model, get_inputs = Loop, lambda: torch.randn(2, 8)
"""
_GROW = "steps.append(self.step(steps))"
_READ = "steps[0] = steps[0].tanh(); steps[0].sum().item()"


def measure_growth(folder: Path, rounds: int) -> Samples:
    """Returns the samples of each row."""
    short, long, reads = (
        Subject(folder / f"loop-{count}", _MODEL.format(count=count, statement=statement), "torch-xla")
        for count, statement in ((500, _GROW), (2000, _GROW), (200, _READ))
    )
    found = defaultdict(list)
    for _ in range(rounds):
        few, many = (subject.cold("compile").result["seconds"]["capture"] for subject in (short, long))
        found["Capture of a list that grows to 2,000, s"].append(many)
        found["4 × the list: capture"].append(many / few)
        floor, built = reads.script("more/floor.py").seconds, reads.cold("compile")
        found["Floor, s"].append(floor)
        found["200 host reads: cold build, s"].append(built.seconds)
        found["200 host reads: export ÷ floor"].append(built.result["seconds"]["export"] / floor)
    return found
