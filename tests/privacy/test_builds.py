"""Real builds of models that are full of canaries, and a search of all that leaves the machine."""

import shutil
import socket
import sys

import pytest

from tests.privacy.canaries import found_in
from tests.store.builds import answer, warnings_in, work
from tests.targets.machine import FIRST, FakeMachine
from tests.workspace import BAD, GOOD, QUICK, Workspace

pytestmark = pytest.mark.slow

# A run holds durations and times of day, so no number of seconds may come near these.
WEIGHT, INPUT, BUFFER, ATTRIBUTE, LOADED, GIVEN, PASSED = (
    *(2345.6781, 8765.4321, 7654.321, 3198.7654, 5431.9876, 6543.2198, 9812.3456),
)
INDEX = "48611"
MODEL = """\
import os
import torch
from torch import nn

TOKEN = os.environ["TTCHOP_TEST_TOKEN"] if {reads_token} else None
WEIGHT, INPUT, BUFFER, ATTRIBUTE, LOADED, PASSED = {numbers}




class Suspect(nn.Module):
    def __init__(self, token, scale):
        super().__init__()
        self.weight = nn.Parameter(torch.full((32, 32), WEIGHT))
        self.register_buffer("buffer", torch.tensor(BUFFER))
        self.register_buffer("index", torch.tensor(int({index})))
        self.padding_mode, self.scale = token, scale
        {setup}

    def forward(self, x, extra):
        {body}


class Net(nn.Module):
    def __init__(self, token, scale):
        super().__init__()
        self.stem, self.suspect = nn.ReLU(), Suspect(token, scale)

    def forward(self, x, extra):
        return self.suspect(self.stem(x), extra)




def load_model(token=None, scale=1):
    print("loading with", TOKEN, token)
    {load}
    return Net(token, scale)


def get_inputs():
    return {inputs}, {extra}
"""
PROMPT = '"CANARY_" + "PROMPT"'
FROM_VARIABLE = 'os.environ["TTCHOP_TEST_INDEX"]'


def model(*body, setup="pass", load="pass", extra="None", inputs="torch.full((32, 32), INPUT)", token=False):
    numbers = WEIGHT, INPUT, BUFFER, ATTRIBUTE, LOADED, PASSED
    parts = {"setup": setup, "load": load, "extra": extra, "inputs": inputs, "numbers": numbers}
    reads = {"reads_token": token, "index": FROM_VARIABLE if "self.index" in body[-1] else 0}
    return MODEL.format(body="\n        ".join(body), **parts, **reads)


# Each has one way for a value to get out. All but the last two fail, and so have a reproducer.
MODELS = {
    "prints": model('print("CANARY_PRINT", extra, TOKEN)', f"return {BAD}", extra=PROMPT, token=True),
    "item": model("return torch.ops.aten.cummax(x * self.buffer.item(), 0)[0]"),
    "in_failing_call": model("return torch.nn.functional.rrelu(x, 0.5, self.buffer.item()).cummax(0)[0]"),
    "listed": model("return (x * self.weight.tolist()[0][0]).cummax(0)[0]"),
    "in_c": model("return (x + torch.full((32,), self.buffer, device=x.device)).cummax(0)[0]"),
    "only_on_device": model("return (x * (self.buffer.item() if x.is_xla else 1)).cummax(0)[0]"),
    "attribute": model("return (x * self.plain).cummax(0)[0]", setup="self.plain = torch.tensor(ATTRIBUTE)"),
    "in_load": model("return (x * self.eps).cummax(0)[0]", setup="self.eps = float(torch.tensor(LOADED))"),
    "by_arg": model("return (x * self.scale).cummax(0)[0]"),
    "by_input": model("return (x * extra).cummax(0)[0]", extra="PASSED"),
    "index": model("return x.flatten().repeat(64)[self.index.item() :][:8].cummax(0)[0]"),
    "raises": model(
        "if x.is_xla: raise ValueError(f'{self.padding_mode} {TOKEN}')", "return x + 1", token=True
    ),
    "torch_quotes": model("return torch.div(x, 2, rounding_mode=extra if x.is_xla else None)", extra=PROMPT),
    "aborts": model("if x.is_xla: print(extra, flush=True); os.abort()", "return x + 1", extra=PROMPT),
    "does_not_load": model("return x", load="raise OSError(token)"),
    "clean": model("return x.tanh() * 0.375 if (x > 0).all() else x"),
}
ARGS = dict.fromkeys(("prints", "raises", "does_not_load"), '{ token = "CANARY_ARG" }')
ARGS["by_arg"] = f"{{ scale = {GIVEN} }}"
VALUES = [
    *("CANARY_ARG", "CANARY_PROMPT", "CANARY_TOKEN", "CANARY_PRINT", INDEX),
    *(WEIGHT, BUFFER, ATTRIBUTE, LOADED, GIVEN, PASSED),
]


def private(space):
    host = socket.gethostname()
    return [*VALUES, INPUT, "CANARY", str(space.path.parent), sys.prefix, f'"{host}"']


def repro_folders(space, folder):
    """Gathers an output folder's reproducers."""
    gathered = space.path / f"{folder}-repro"
    shutil.rmtree(gathered, ignore_errors=True)
    for repro in (space.path / folder).rglob("repro"):
        shutil.copytree(repro, gathered / repro.parent.name)
    return gathered


def build(space, store, *flags, team="team", code=2):
    places = ("--cache-dir", space.path.parent / store, "--remote-cache", team, "--dir", store)
    done = space.ttchop("build", *places, *flags, "--json", code=code)
    assert not warnings_in(done.err)
    return done.json()


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("CANARY_FOLDER"))
    space.env |= {"TTCHOP_TEST_TOKEN": "CANARY_TOKEN", "TTCHOP_TEST_INDEX": INDEX}
    lines = ['[defaults]\ntarget = "mock"\ndepth = "compile"\n[models]']
    for name, text in MODELS.items():
        (space.path / f"{name}.py").write_text(text)
        lines.append(f'{name} = {{ model = "{name}.py", args = {ARGS.get(name, "{}")} }}')
    (space.path / "ttchop.toml").write_text("\n".join(lines))
    return space


@pytest.fixture(scope="module")
def first(space):
    return build(space, "mine", "--tag", "nightly")


def test_no_canary_leaves_and_the_local_report_has_them_all(space, first):
    assert found_in(space.path / "team", private(space)) == {}
    assert found_in(repro_folders(space, "mine"), private(space)) == {}
    assert len(list((space.path / "mine-repro").iterdir())) == len(MODELS) - 2
    assert set(found_in(space.path / "mine", VALUES)) == set(VALUES)


def test_a_colleague_gets_the_same_results_and_repeats_only_what_holds_a_value(space, first):
    theirs = build(space, "theirs", "--remote-read-only", "clean", "prints", "item", "raises", code=1)[
        "models"
    ]
    for name, result in theirs.items():
        assert answer(result) == answer(first["models"][name])
    assert {name: work(result) for name, result in theirs.items()} == {
        "clean": (0, 0),
        "prints": (0, 0),
        "item": (2, 2),  # the programs that hold the value
        "raises": (2, 0),
    }


def test_a_fetched_run_opens_whole_and_differs_only_in_what_changed(space, first):
    fetching = ("--cache-dir", space.path.parent / "fetcher", "--remote-cache", "team")
    assert not warnings_in(space.ttchop("report", "nightly", "--dir", "fetched", *fetching).err)
    assert "Only the store that built it" in (
        space.ttchop("report", "nightly", "--dir", "no", "--share-values", *fetching, code=2).err
    )
    same = space.ttchop("diff", "nightly", "./mine", "--json", *fetching).json()
    assert [same[name] for name in ("causes", "regressed", "fixed", "changed")] == [[]] * 4
    build(space, "mine", "prints", "--arg", "token=CANARY_OTHER", "--dir", "other", team="", code=1)
    changed = space.ttchop("diff", "nightly", "./other", "--model", "prints", *fetching).out
    assert "args.token" in changed and "CANARY" not in changed


def test_a_redacted_folder_and_the_op_lines_have_no_canary(space, first):
    space.ttchop("report", "./mine", "--dir", "public", "--redact")
    space.env["TTCHOP_VERBOSE"] = "1"
    try:
        log = space.ttchop("build", "--cache-dir", space.path.parent / "mine", "--dir", "logged", code=2).err
    finally:
        del space.env["TTCHOP_VERBOSE"]
    lines = [line for line in log.splitlines() if "ttchop_op " in line]
    (space.path / "public/ops.log").write_text("\n".join(lines))
    assert len(lines) > len(MODELS) and found_in(space.path / "public", private(space)) == {}


def test_a_push_sends_what_a_build_would(space, first):
    space.ttchop("cache", "push", "--cache-dir", space.path.parent / "mine", "--remote-cache", "pushed")
    assert found_in(space.path / "pushed", private(space)) == {}
    built, pushed = (
        {one.name for one in space.path.glob(f"{name}/v1/entries/*/*")} for name in ("team", "pushed")
    )
    assert built <= pushed


def test_opting_in_repeats_no_work_and_spares_a_colleague_all_of_it(space, first):
    shutil.copytree(space.path / "team", space.path / "open")
    names = ("item", "prints", "raises", "--dir", "shown")
    shown = build(space, "mine", *names, "--share-values", team="open", code=1)["models"]
    assert {one["work"]["captured"] for one in shown.values()} == {False}
    assert set(found_in(space.path / "open", VALUES)) >= {"CANARY_ARG", "CANARY_PROMPT", BUFFER}
    assert "CANARY_ARG" in found_in(repro_folders(space, "shown"), VALUES)
    theirs = build(space, "trusted", "item", "raises", "--remote-read-only", team="open", code=1)["models"]
    assert {work(one) for one in theirs.values()} == {(0, 0)}
    hidden = build(space, "mine", *names, team="", code=1)["models"]
    assert {one["work"]["captured"] for one in hidden.values()} == {False}
    assert found_in(repro_folders(space, "shown"), private(space)) == {}


def test_the_values_that_a_mismatch_quotes_stay_until_they_are_asked_for(tmp_path):
    space, machine = Workspace(tmp_path), FakeMachine(tmp_path / "machine")
    machine.add_card(0, FIRST)
    machine.switch("rounds-integers")
    space.env |= machine.environ() | {"TTCHOP_TEST_INDEX": INDEX}
    body = "return ((x + self.weight).bfloat16().float().clamp(0, 1) > 0).int() * self.counts"
    setup = f"self.register_buffer('counts', torch.full((32, 32), int({FROM_VARIABLE}), dtype=torch.int32))"
    (space.path / "model.py").write_text(model(body, setup=setup))
    flags = ("model.py", f"--plugin={machine.plugin}", "--devices=0")
    mine = build(space, "mine", *flags, code=1)
    assert {one["kind"] for one in mine["findings"]} == {"mismatch"}
    assert INDEX in found_in(space.path / "mine", private(space))
    assert found_in(space.path / "team", private(space)) == {}
    assert found_in(repro_folders(space, "mine"), private(space)) == {}

    theirs = build(space, "theirs", *flags, "--remote-read-only", code=1)
    assert ([one["id"] for one in theirs["findings"]], work(theirs)) == (
        [one["id"] for one in mine["findings"]],
        (0, 0),
    )
    space.ttchop(
        "cache", "push", "--share-values", "--cache-dir", tmp_path / "mine", "--remote-cache", "team"
    )
    assert INDEX in found_in(space.path / "team", private(space))


def test_a_bare_push_leaves_out_other_projects(tmp_path):
    ours, theirs = (Workspace((tmp_path / name).mkdir() or tmp_path / name) for name in ("ours", "theirs"))
    theirs.env = ours.env
    ours.model(GOOD)
    theirs.model("x.sin()", name="CANARY_MODULE")
    built = ours.ttchop("build", "model.py", *QUICK, "--json").json()
    theirs.ttchop("build", "model.py", *QUICK)
    said = ours.ttchop("cache", "push", "--remote-cache", tmp_path / "team").out
    assert f"1 run of {ours.path}/model.py::load_model" in said and "The store has 1 other run." in said
    assert found_in(tmp_path / "team", ["CANARY_MODULE", "stablehlo.sine", "stablehlo.abs"]).keys() == {
        "stablehlo.abs"
    }
    assert len(list(tmp_path.glob("team/v1/entries/verdict/*"))) == built["work"]["ops_tested"]
