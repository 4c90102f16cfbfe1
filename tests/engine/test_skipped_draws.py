"""Random weights are not drawn until something reads them, and nothing but the time shows that."""

import pytest

from tests.engine.project import module

pytestmark = pytest.mark.slow

# Each import of a model leaves a line in its folder's log. With REAL, its load acts on the world before it
# draws, and so skips nothing.
TOP = """
import copy, os, threading
with open(os.path.dirname(__file__) + "/loads.log", "a") as log:
    log.write("load\\n")

def weight_of(model):
    return model.wide.weight.detach()[0]

def swallowed(read):
    try:
        return read()
    except BaseException:
        return 0.0

def in_thread(read):
    found = [0.0]
    thread = threading.Thread(target=lambda: found.append(read()))
    thread.start()
    thread.join()
    return found[-1]

def unseen(read):
    with torch._C._DisableTorchDispatch():
        return read()
"""
INIT = "self.wide = nn.Linear(32, 70_000)\nself.narrow = nn.Linear(32, 32)\nself.scale = 2.0"
SCALED = "x: self.narrow(x) * self.scale"


def model(forward=SCALED, load="pass", init="", **rest):
    load = f"if REAL:\n    os.utime(os.path.dirname(__file__) + '/loads.log')\nm = Net()\n{load}\nreturn m"
    return module(forward, f"{INIT}\n{init}", top=TOP, load=load, **rest)


UNREAD = {
    "plain": model(),
    "cast_and_copied": model(
        "x: self.narrow(x.bfloat16())", "nn.init.zeros_(m.narrow.bias)\nm = copy.deepcopy(m).bfloat16()"
    ),
    "seeded_again": model(load="torch.manual_seed(1)\nm.scale = torch.randint(2, 999, ()).item()"),
    "drawn_on_meta": model(load="nn.Linear(32, 32, device='meta'), torch.randn(2, device='meta')"),
    "inputs_drawn": model("x: self.narrow(x) * x[0, 0].item()"),
    "layers": model(
        "x: self.narrow(self.norm(self.conv(x[None]))[0] + self.table).softmax(-1)",
        init="self.conv, self.norm = nn.Conv1d(32, 32, 1), nn.BatchNorm1d(32)\n"
        "self.table = nn.Parameter(torch.randn(32, 32) * 0.02)",
    ),
}
READ = {
    "item": model(load="m.scale = weight_of(m)[0].item()"),
    "numpy": model(load="m.scale = swallowed(lambda: float(weight_of(m).numpy()[0]))"),
    "later_draw": model(load="m.scale = torch.randint(2, 999, ()).item()"),
    "copied_state": model(
        load="own = torch.Generator()\nown.set_state(torch.get_rng_state())\n"
        "m.scale = torch.rand((), generator=own).item()"
    ),
    "unseen_draw": model(load="m.scale = unseen(lambda: torch.rand(()).item())"),
    "saved": model(
        load="path = os.path.dirname(__file__) + '/saved.pt'\n"
        "if not os.path.exists(path):\n    torch.save(m.state_dict(), path)\n"
        "m.load_state_dict(torch.load(path))"
    ),
    "in_a_thread": model("x: x * in_thread(lambda: swallowed(lambda: weight_of(self).tolist()[0]))"),
    "shape": model("x: x[: int((self.narrow(x) > 0).nonzero().shape[0]) % 30 + 1].abs()"),
    "only_when_compiled": model(
        "x: x * (self.narrow(x).sum().item() if torch.compiler.is_compiling() else 2.0)"
    ),
}
BROKEN = {
    "dtypes": model("x: self.narrow(x.double())"),
    "index": model("x: self.narrow(x)[torch.tensor([0])] + self.narrow(x)[torch.tensor([99])]"),
    "overlap": model("x:\ny = self.narrow(x).flatten()\ny[1:] += y[:-1]\nreturn y"),
}


def test_a_build_says_what_it_says_with_real_weights_and_loads_again_only_after_a_read(project):
    models = UNREAD | READ | BROKEN
    for name, source in models.items():
        project.add(name, f"REAL = False\n{source}")
        project.add(f"{name}_real", f"REAL = True\n{source}")

    def loads(name):
        return len((project.path / name / "loads.log").read_text().split())

    def outcome(name):
        found = project.analysis(name=name)
        ops = sorted(found["tests"]), [unit["key"] for unit in found["units"]]
        return ops, *(found.get(part) for part in ("findings", "notes", "weightless", "vetted", "untested"))

    built = project.build(code=2)
    errors = {name: one["error"] for name, one in built["models"].items() if one.get("error")}
    assert errors.keys() == {f"{name}{twin}" for name in BROKEN for twin in ("", "_real")}
    for name in BROKEN:
        assert errors[name].splitlines()[-1] == errors[f"{name}_real"].splitlines()[-1]
    for name in UNREAD | READ:
        assert outcome(name) == outcome(f"{name}_real"), name
    assert {name: loads(name) for name in models} == {name: 1 if name in UNREAD else 2 for name in models}
    assert {loads(f"{name}_real") for name in models} == {1}

    project.add("item", f"REAL = False\n{READ['item'].replace('* self.scale', '+ self.scale')}")
    project.build("item", code=0)
    assert loads("item") == 3  # the store has noted that it needs its values
