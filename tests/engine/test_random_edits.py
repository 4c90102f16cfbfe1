"""After any sequence of edits, a warm build says exactly what a cold one does."""

import json
import random

import pytest

from tests.engine.project import BAD, net

pytestmark = pytest.mark.slow

MODELS, STEPS = 4, 5
EXPRESSIONS = (
    "-x",
    "x * settings.SCALE",
    "x + self.gain",
    "shared.apply(x)",
    "x.cummax(-1).values",
    "torch.fmax(x, -x)",
    "x[:1][-2:].sum() + x",
    "x.cummax(-1).values if CONFIG['flag'] else x.abs()",
    "shared.apply(x) if x.device.type == 'xla' else -x",
    "x * settings.SCALE if x.is_xla else -x",
)
CHOICES = {
    "first": EXPRESSIONS,
    "second": EXPRESSIONS,
    "helper": ("x.abs()", "x.tanh()", "x.cummax(-1).values"),
    "scale": (2, 3),
    "gain": (1, 2),
    "flag": (False, True),
    "width": (32, 64),
    "layers": ("First(), Second()", "Second(), First()", "First(), First(), nn.Sequential(Second())"),
    "padding": ("", "\n", "# a remark\n\n\n"),
}
SOURCE = """\
{padding}import json, pathlib, torch
from torch import nn
import settings, shared

CONFIG = json.loads(pathlib.Path(__file__).with_name("config.json").read_text())

class First(nn.Module):
    gain = {gain}
    def forward(self, x):
        return {first}
{padding}
class Second(First):
    def forward(self, x):
        return {second}

def load_model():
    return nn.Sequential({layers})

def get_inputs():
    return torch.randn(32, {width})
"""


def write(project, name, state):
    project.add(name, SOURCE.format(**state))
    project.write(f"{name}/settings.py", f"SCALE = {state['scale']}")
    project.write(f"{name}/shared.py", f"{state['padding']}def apply(x):\n    return {state['helper']}")
    project.write(f"{name}/config.json", json.dumps({"flag": state["flag"]}))


def answers(project, folder, *flags):
    project.ttchop("build", "--target=mock", "--depth=compile", "--dir", folder, *flags, code=1)
    found = {}
    for name in project.listed:
        analysis = project.analysis(folder, name)
        for finding in analysis["findings"]:
            finding.pop("trace", None)  # it holds the toolchain's time stamps
        programs = {
            key: (test["program"], test["verdict"].get("kind")) for key, test in analysis["tests"].items()
        }
        units = [(unit["occurrences"], unit["status"], unit.get("graphs")) for unit in analysis["units"]]
        found[name] = analysis["modules"], analysis["findings"], analysis.get("snippets"), programs, units
    return found


def test_warm_equals_cold(project):
    chance = random.Random(20)
    project.add("fails", net(BAD))  # so that every build exits 1
    states = {f"m{n}": {key: chance.choice(values) for key, values in CHOICES.items()} for n in range(MODELS)}
    seen = set()
    for step in range(STEPS + 1):
        for name, state in states.items():
            for key in chance.sample(sorted(CHOICES), 2):
                state[key] = chance.choice([value for value in CHOICES[key] if value != state[key]])
            write(project, name, state)
        warm = answers(project, "warm")
        if step:
            assert warm == answers(project, "cold", "--no-cache"), states
        seen |= {finding["kind"] for answer in warm.values() for finding in answer[1]}
    assert seen == {"unsupported", "cpu_fallback", "trace_error"}
