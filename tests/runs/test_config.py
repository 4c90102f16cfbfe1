"""ttchop.toml."""

import random

import pytest

from ttchop.config.specs import model_spec
from ttchop.config.toml import load_config
from ttchop.errors import InputError
from ttchop.records.options import KnownFailure, ModelSpec, Options

TEXT = """\
budget = 90
dir = "out"
remote_cache = "s3://bucket/ttchop"

[defaults]
depth = "compile"
compile_options = { optimization_level = 1, enable_trace = false }

[models.bert]
model = "zoo/bért.py"
plugin = "../libtt.so"
compile_options = { enable_trace = true }

[[models.bert.known]]
ticket = "https://example.com/1"
op = "cummax"

[models."net-1.5"]
model = "net.py::small"
inputs = "data.py::batch"
depth = "run"

[models.dump]
ir = "dumps"
"""
MODEL = '[models.a]\nmodel = "a.py"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "ttchop.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "ttchop.toml")

    return load


def test_models_inherit_defaults_and_paths_are_relative_to_the_file(load, tmp_path):
    config = load(TEXT)
    bert, net, dump = config.models
    assert (config.budget, config.dir, config.remote_cache) == (90, tmp_path / "out", "s3://bucket/ttchop")
    assert bert == ModelSpec(
        name="bert",
        model=f"{tmp_path}/zoo/bért.py::load_model",
        inputs=f"{tmp_path}/zoo/bért.py::get_inputs",
        options=Options(
            depth="compile",
            plugin=f"{tmp_path.parent}/libtt.so",
            compile_options={"optimization_level": "1", "enable_trace": "true"},
        ),
        known=(KnownFailure(ticket="https://example.com/1", op="cummax"),),
    )
    assert (net.name, net.inputs, net.options.depth) == ("net-1.5", f"{tmp_path}/data.py::batch", "run")
    assert dump.ir == (f"{tmp_path}/dumps",)


def test_a_models_dependencies_add_to_those_of_the_defaults(load, tmp_path):
    text = '[defaults]\ndepends = "data"\n' + MODEL + 'depends = ["weights"]\n[models.b]\nmodel = "b.py"'
    first, second = (spec.options.depends for spec in load(text).models)
    assert (first, second) == ((f"{tmp_path}/data", f"{tmp_path}/weights"), (f"{tmp_path}/data",))


@pytest.mark.parametrize("model", ["a.py", "zoo/a.py::make", "~/a.py", "odd::folder/a.py::make"])
def test_a_model_is_named_as_on_the_command_line(load, tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    [listed], given = load(f'[models.a]\nmodel = "{model}"').models, model_spec(model)
    assert (listed.model, listed.inputs) == (given.model, given.inputs)
    assert given.inputs == given.files[0] + "::get_inputs"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_as_windows_saves_it(load, encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)) == load(TEXT)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MODEL + 'dept = "run"', "unknown key models.a.dept. The nearest valid key is depth."),
        (MODEL + "root-only = true", "The nearest valid key is root_only."),
        ('[model.a]\nmodel = "a.py"', "unknown key model. The nearest valid key is models."),
        (
            '[defaults]\ntraget = "cpu"\n' + MODEL,
            "unknown key defaults.traget. The nearest valid key is target.",
        ),
        (MODEL + 'known = [{ tiket = "x" }]', "models.a.known[0].tiket. The nearest valid key is ticket."),
        (MODEL + "budget = 5", "It belongs at the top of the file"),
        ('depth = "run"\n' + MODEL, "It belongs in [defaults]"),
        (MODEL + 'target = "mok"', "models.a.target cannot be 'mok'. Did you mean mock?"),
        (MODEL + 'arch = "blakhole"', "Did you mean blackhole?"),
        (MODEL + 'known = [{ ticket = "x", kind = "unsuported" }]', "Did you mean unsupported?"),
        (MODEL + 'known = [{ op = "x" }]', "models.a.known[0] needs a ticket"),
        (MODEL + 'root_only = "yes"', "models.a.root_only: expected bool, got str"),
        (MODEL + "timeout = 0", "models.a.timeout must be more than 0"),
        ("budget = 0\n" + MODEL, "budget must be more than 0"),
        (MODEL + "pcc = 99", "models.a.pcc must be between -1 and 1"),
        (MODEL + "max_error = nan", "must be a finite number"),
        (MODEL + 'ir = "x"', "needs either model or ir"),
        ('[models.a]\nmodel = "a.py::"', 'must be "file.py" or "file.py::function"'),
        ('[models."../a"]\nmodel = "a.py"', "cannot name a model"),
        ('[models.llama-3.1]\nmodel = "a.py"', 'needs quotes, as in [models."llama-3.1"]'),
        (MODEL + MODEL.replace(".a]", ".A]"), "differ only in case"),
        (MODEL + MODEL, "is not valid TOML"),
        (MODEL + "pcc =\xa00.9", "(at line 3, column 6), at '\\xa0'"),
        (MODEL + 'target = ""', "cannot be ''. It takes auto, device"),
        ("", "it lists no models"),
        (TEXT.encode("cp1252"), "line 10 is not UTF-8"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(load, text, said):
    with pytest.raises(InputError, match=r"ttchop\.toml") as raised:
        load(text)
    assert said in str(raised.value)


def test_any_value_under_any_key_is_read_or_refused_by_name(load):
    draw = random.Random(0)
    values = [
        "1",
        "-1.5",
        "true",
        '""',
        '"x"',
        "[]",
        "[1]",
        '["x"]',
        "{}",
        "{ a = [] }",
        "[{}]",
        "2026-01-01",
    ]
    keys = ["model", "inputs", "ir", "known", *Options.__struct_fields__]
    refused = 0
    for _ in range(300):
        key = draw.choice(keys)
        table = {"model": '"a.py"', key: draw.choice(values)}
        try:
            load("[models.a]\n" + "".join(f"{name} = {value}\n" for name, value in table.items()))
        except InputError as error:
            refused += 1
            assert key in str(error).partition("ttchop.toml")[2]
    assert 150 < refused < 300
