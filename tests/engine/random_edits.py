"""Makes seeded edits to small models, and holds each warm build against a cold one.

A model has one switch. An edit turns it, moves it to another place, has it act in another way, or changes
something else. `python -m tests.engine.random_edits EDITS [SEED]` prints how many answers differed.
"""

import io
import json
import os
import random
import sqlite3
import struct
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from tests.engine.project import BAD, GOOD, Project, net

# Where the switch is kept: an expression that reads it, and what `store` writes for it.
PLACES = {
    "source": "{on}",
    "module": "__import__('settings').ON",
    "json": "json.loads((HERE / 'config.json').read_text())",
    "variable": "int(os.environ['SWITCH_' + HERE.name])",
    "absence": "int((HERE / 'mark').exists())",
    "listing": "len(os.listdir(HERE / 'parts'))",
    "link": "int(((HERE / 'current').resolve() / 'on').read_text())",
    "time": "int((HERE / 'dated').stat().st_mtime) % 2",
    "zip": "(sys.path.insert(0, str(HERE / 'lib.zip')), __import__('zipped').ON)[1]",
    "package_data": "int(pkgutil.get_data('package', 'on'))",
    "safetensors": "int(__import__('safetensors.torch').torch.load_file(HERE / 'w.safetensors')['on'])",
    "memory_map": "int(torch.from_file(str(HERE / 'byte'), size=1, dtype=torch.uint8))",
    "sqlite": "sqlite3.connect(f'file:{{HERE}}/on.db?mode=ro', uri=True).execute('pragma user_version')"
    ".fetchone()[0]",
    "child_process": "int(os.system(f'grep -q 1 {{HERE}}/declared/link/on') == 0)",
    "temporary_file": "through_a_file({on})",
}
# How it acts: the body of `Part.forward`, and a last line for its constructor.
ACTIONS = {
    "branch": (f"return {BAD} if ON else {GOOD}", ""),
    "fallback": (f"return torch.fmax(x, -x) if ON else {GOOD}", ""),
    "trace_error": (f"return (x > 0).type(x.type()) if ON else {GOOD}", ""),
    "helper": (f"return shared.apply(x) if ON and x.is_xla else {GOOD}", ""),
    "device_alias": (f"at = x.device; return {GOOD} if at == CPU or not self.on else {BAD}", "self.on = ON"),
    "device_table": (f"return {BAD} if {{CPU: 0}}.get(x.device, self.on) else {GOOD}", "Part.on = ON"),
    "closure": ("return self.act(x)", "self.act = shared.activation(ON)"),
    "value": (f"return {BAD} if x.is_xla and self.on.item() else {GOOD}", "self.on = torch.tensor([ON])"),
    "autocast": ("return x @ self.gain", "torch.set_autocast_enabled('xla', bool(ON))"),
    "kept": (f"y = {BAD}; ON and KEPT.append(y); return {GOOD}", ""),
    "first_call": (f"KEPT.append(0); return {BAD} if ON and len(KEPT) == 1 else {GOOD}", ""),
    "backward_hook": (f"return {GOOD}", "ON and self.register_full_backward_hook(shared.hook)"),
    "unfrozen": ("return x + shared.Scan.apply(self.gain)", "self.gain.requires_grad_(bool(ON))"),
}
WITH_GRADIENTS = ("backward_hook", "unfrozen")
CHOICES = {
    "on": (0, 1),
    "place": tuple(PLACES),
    "action": tuple(ACTIONS),
    "helper": ("x.tanh()", BAD),
    "rows": (32, 64),
    "layers": ("Part(), nn.Tanh()", "Part(), Part()"),
    "padding": ("", "# a remark\n\n\n"),
}
WEIGHTS = (6, 1, 1, 3, 0.5, 0.5, 0.5)  # of each choice: the switch and the helper are the hardest to notice
SOURCE = """\
{padding}import json, os, pathlib, pkgutil, sqlite3, sys, tempfile, torch
from torch import nn
import shared

def through_a_file(value):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(value, folder + "/value")
        return torch.load(folder + "/value")

HERE, CPU, KEPT = pathlib.Path(__file__).parent, torch.device("cpu"), []
ON = {read}

class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(32, 32))
        {init}
    def forward(self, x):
        {body}

def load_model():
    return nn.Sequential({layers})

def get_inputs():
    return torch.randn({rows} // 32, 32, 32)
"""
SHARED = f"""\
{{padding}}import torch
def apply(x):
    return {{helper}}
def activation(on):
    return lambda x: apply(x) if on and not x.is_cpu else {GOOD}
def hook(module, given, _):
    return (apply(given[0]),)
class Scan(torch.autograd.Function):
    forward = staticmethod(lambda context, x: -x)
    backward = staticmethod(lambda context, x: apply(x))
"""


def put(path, content):
    """Writes a file unless it has this content, so that an edit touches nothing else."""
    data = content if isinstance(content, bytes) else content.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != data:
        path.write_bytes(data)


def link(path, target):
    if not path.is_symlink() or os.readlink(path) != target:
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def store(project, folder, place, on):
    """Puts the switch's value in its place."""
    match place:
        case "module":
            put(folder / "settings.py", f"ON = {on}")
        case "json":
            put(folder / "config.json", json.dumps(on))
        case "variable":
            project.env[f"SWITCH_{folder.name}"] = str(on)
        case "absence" | "listing":
            mark = folder / ("mark" if place == "absence" else "parts/mark")
            put(mark, "")
            if not on:
                mark.unlink()
        case "link":
            put(folder / f"version{on}/on", str(on))
            link(folder / "current", f"version{on}")
        case "time":
            put(folder / "dated", "")
            os.utime(folder / "dated", (10**9 + on,) * 2)
        case "zip":
            with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
                archive.writestr(zipfile.ZipInfo("zipped.py"), f"ON = {on}")
            put(folder / "lib.zip", data.getvalue())
        case "package_data":
            put(folder / "package/__init__.py", "")
            put(folder / "package/on", str(on))
        case "safetensors":
            header = json.dumps({"on": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
            put(folder / "w.safetensors", struct.pack("<Q", len(header)) + header + bytes([on]))
        case "memory_map":
            put(folder / "byte", bytes([on]))
        case "sqlite":
            with closing(sqlite3.connect(":memory:")) as database:
                database.execute(f"pragma user_version = {on}")
                put(folder / "on.db", database.serialize())
        case "child_process":
            put(folder / "real/on", str(on))


def write(project, name, state):
    folder, (body, init) = project.path / name, ACTIONS[state["action"]]
    put(
        folder / "model.py",
        SOURCE.format(read=PLACES[state["place"]].format(**state), body=body, init=init, **state),
    )
    put(folder / "shared.py", SHARED.format(**state))
    (folder / "real").mkdir(exist_ok=True)
    link(folder / "declared/link", "../real")
    store(project, folder, state["place"], state["on"])
    project.list(name, backward=state["action"] in WITH_GRADIENTS, depends=[f"{name}/declared"])


def answers(project, folder, *flags):
    project.ttchop("build", "--target=mock", "--depth=compile", "--dir", folder, *flags, code=1)
    found = {}
    for model in json.loads((project.path / folder / "run.json").read_text())["models"]:
        analysis = model["analysis"]
        for finding in analysis["findings"]:
            finding.pop("trace", None)  # it holds the toolchain's time stamps
        found[model["name"]] = {
            "programs": {
                key: (one["program"], one["verdict"].get("kind")) for key, one in analysis["tests"].items()
            },
            "units": [(one["occurrences"], one["status"], one.get("graphs")) for one in analysis["units"]],
            **{name: analysis.get(name) for name in ("modules", "findings", "untested", "snippets", "notes")},
        }
    return found


def edits(project, seed, models, steps):
    """Edits each model at each step, and yields (state before, state after, warm answer, cold answer)."""
    chance = random.Random(seed)
    project.add("fails", net(BAD))  # so that every build exits 1
    places, actions = (chance.sample(sorted(table), len(table)) for table in (PLACES, ACTIONS))
    states = {}
    for number in range(models):  # between them, they begin with every place and every action
        state = {key: chance.choice(values) for key, values in CHOICES.items()}
        states[f"m{number}"] = state | {
            "place": places[number % len(places)],
            "action": actions[number % len(actions)],
        }
        write(project, f"m{number}", states[f"m{number}"])
    answers(project, "warm")
    for _ in range(steps):
        before = {name: dict(state) for name, state in states.items()}
        for name, state in states.items():
            (key,) = chance.choices(list(CHOICES), WEIGHTS)
            state[key] = chance.choice([value for value in CHOICES[key] if value != state[key]])
            write(project, name, state)
        warm, cold = answers(project, "warm"), answers(project, "cold", "--no-cache")
        for name, state in states.items():
            yield before[name], dict(state), warm[name], cold[name]


if __name__ == "__main__":
    wanted, seed = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    made = differences = 0
    with tempfile.TemporaryDirectory() as home:
        for old, new, warm, cold in edits(Project(Path(home)), seed, models=50, steps=-(-wanted // 50)):
            made += 1
            if warm != cold:
                differences += 1
                print([part for part in warm if warm[part] != cold[part]], "differ after", old, "->", new)
            if made % 50 == 0:
                print(f"{made} edits, {differences} differences", flush=True)
    sys.exit(bool(differences))
