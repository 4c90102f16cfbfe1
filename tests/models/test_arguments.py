"""`--arg`, and `args` in ttchop.toml and the API."""

import re
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.project import work
from tests.models.results import FLAGS, root_inputs
from ttchop import api
from ttchop.config.toml import load_config
from ttchop.errors import InputError
from ttchop.frontends.worker.load.arguments import Arguments
from ttchop.records.arguments import text_of, value_of

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@pytest.mark.filterwarnings("ignore:invalid")
@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4))
def test_a_value_survives_being_held_as_text(value):
    assert repr(value_of(text_of(value))) == repr(value)


def takes(
    plain=None,
    named="a",
    text: str = "",
    rate: float = 1,
    sides: tuple[int, int] | None = None,
    file: Path | None = None,
    mode: Literal["a", "b"] = "a",
    count: int = 0,
):
    return locals()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("plain", "2", 2),
        ("plain", "1e-3", 0.001),
        ("plain", "false", False),
        ("plain", "True", True),
        ("plain", "1,3", (1, 3)),
        ("plain", "relu", "relu"),
        ("plain", '"2"', "2"),
        ("plain", "__import__('os')", "__import__('os')"),
        ("named", "1.10", "1.10"),
        ("text", "1.10", "1.10"),
        ("rate", "2", 2.0),
        ("sides", "[2, 3]", (2, 3)),
        ("file", "a/b", Path("a/b")),
        ("mode", "b", "b"),
    ],
)
def test_a_value_gets_the_type_that_its_parameter_asks_for(name, text, value):
    assert repr(Arguments({name: text}).bind(takes)()[name]) == repr(value)


@pytest.mark.parametrize(
    ("name", "text"), [("count", "two"), ("count", "1.5"), ("mode", "c"), ("sides", "1")]
)
def test_a_value_that_does_not_fit_the_annotation_is_refused(name, text):
    with pytest.raises(InputError, match=f"--arg {name} must be of the type .*, not {text}$"):
        Arguments({name: text}).bind(takes)


def test_an_annotation_that_cannot_be_evaluated_is_ignored():
    def load(size: "OnlyForTypeCheckers" = 1):  # noqa: F821
        return size

    assert Arguments({"size": "3"}).bind(load)() == 3


def test_kwargs_gets_only_what_neither_function_names():
    arguments = Arguments({"width": "1", "batch": "2", "other": "3"})
    bound = arguments.bind_all(lambda width, **rest: (width, rest), lambda width, batch: (width, batch))
    arguments.check_all_taken("them")
    assert [function() for function in bound] == [(1, {"other": 3}), (1, 2)]


def test_an_argument_that_no_function_takes_lists_those_that_there_are():
    arguments = Arguments({"bacth": "2"})
    arguments.bind_all(lambda width=1: 0, lambda batch=1: 0)
    with pytest.raises(InputError, match=r"--arg bacth is not among .* These are: width, batch\.$"):
        arguments.check_all_taken("them")


def test_a_parameter_without_a_default_must_be_given():
    def load_model(width): ...

    with pytest.raises(
        InputError, match=re.escape("load_model() needs a value for width: give --arg width=")
    ):
        Arguments({}).bind(load_model)


def test_the_values_of_a_config_keep_their_types_and_add_to_the_defaults(project):
    table = '{ batch = 2, name = "2", on = true, sides = [1, 2], more = { rate = 0.5 } }'
    text = f'[defaults]\nargs = {{ batch = 1, seq = 8 }}\n[models.a]\nmodel = "a.py"\nargs = {table}'
    [spec] = load_config(project.write("ttchop.toml", text)).models
    values = {name: value_of(text) for name, text in spec.options.args.items()}
    assert values == {"batch": 2, "seq": 8, "name": "2", "on": True, "sides": [1, 2], "more": {"rate": 0.5}}


def test_a_value_that_is_no_plain_data_is_refused(project):
    with pytest.raises(InputError, match=r"ttchop.toml: models.a.args.day can hold only"):
        load_config(project.write("ttchop.toml", '[models.a]\nmodel = "a.py"\nargs = { day = 2026-01-01 }'))
    with pytest.raises(InputError, match=r"^args.make can hold only"):
        api.build("model.py", args={"make": print})
    with pytest.raises(InputError, match=r"^args takes names with their values"):
        api.build("model.py", args=["batch=2"])


MODEL = """
import torch

def load_model(width=32):
    return torch.nn.Linear(width, 32)

def get_inputs(batch=1, width=32):
    return torch.randn(batch, width)
"""


@pytest.mark.slow
def test_arguments_reach_both_functions_and_are_in_the_keys(project):
    def build(batch):
        given = ("--arg", "width=64", "--arg", f"batch={batch}")
        return project.build("model.py", *given, "--dir", "out", code=0, flags=FLAGS)

    file = project.write("model.py", MODEL)
    build(2)
    assert root_inputs(project.analysis("out")) == ["2x64 float32"]
    assert work(project.ttchop(*project.analysis("out")["command"][1:], "--json").json()) == (False, 0, 0)
    options = {"target": "mock", "depth": "compile", "front_end": "torch-xla", "root_only": True}
    store = project.env["TTCHOP_CACHE_DIR"]
    assert not api.build(file, args={"batch": 2, "width": 64}, cache_dir=store, **options).work.captured

    assert work(build(3))[:2] == (True, 1)
    assert root_inputs(project.analysis("out")) == ["3x64 float32"]
    assert "args.batch" in project.ttchop("diff").out
