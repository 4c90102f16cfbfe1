"""Naming runs, finding them again, and `ttchop runs`."""

import json

import pytest

from tests.report.records import failing, model, passing, run_of
from tests.runs.samples import save, ttchop
from ttchop.errors import InputError
from ttchop.records.run import Git
from ttchop.runs.codec import encode_run
from ttchop.runs.history import check_tag, open_run
from ttchop_cache import Store


@pytest.fixture
def ids(store, tmp_path):
    """Runs 0, 2 and 3 are of one model, and run 1 of another."""
    return [
        save(store, 0, passing(), tags=["nightly", "v1.0"]).id,
        save(store, 1, model(passing(), "Other"), subject=f"{tmp_path}/other.py::load_model").id,
        save(store, 2, passing(), tags=["nightly"]).id,
        save(store, 3, failing(), git=Git("4f0c2d1e99", dirty=True)).id,
    ]


def listed(*arguments):
    return [run["id"] for run in ttchop("runs", *arguments, "--json").json()["runs"]]


@pytest.mark.parametrize(
    ("ref", "number"),
    [
        ("latest", 3),
        ("latest~0", 3),
        ("latest~", 2),
        ("latest~2", 0),
        ("nightly", 2),
        ("v1.0", 0),
        ("20260210-130301-abcd01", 1),
        ("20260210-130301", 1),
        ("abcd01", 1),
    ],
)
def test_names_of_a_run(ids, ref, number):
    assert listed(ref) == [ids[number]]


@pytest.mark.parametrize(
    ("ref", "said"),
    [
        ("nigthly", "Did you mean nightly?"),
        ("lastest", "Did you mean latest"),
        ("abcd", "is ambiguous: it fits 4 runs:\n  20260210-130303-abcd03"),
        ("zzz", "The newest runs are:\n  20260210-130303-abcd03"),
        ("latest~3", "has only 3 runs"),
        ("no/folder", "there is no folder no/folder"),
        ("store", "store is not an output folder"),
        ("", "cannot be empty"),
    ],
)
def test_an_unknown_or_ambiguous_run_lists_the_near_ones(ids, ref, said):
    done = ttchop("diff", ref, "latest")
    assert (done.code, done.out) == (2, "")
    assert said in done.err


def test_a_folder_and_a_tag_of_one_name_are_ambiguous(ids, tmp_path):
    (tmp_path / "nightly").mkdir()
    (tmp_path / "nightly" / "run.json").write_bytes(encode_run(run_of(failing())))
    assert f"write ./nightly for the folder, or {ids[2]}" in ttchop("diff", "nightly").err
    assert ttchop("diff", "./nightly").code == 0


def test_a_models_folder_in_a_suites_is_a_run(store, tmp_path):
    (tmp_path / "out" / "b").mkdir(parents=True)
    (tmp_path / "out" / "run.json").write_bytes(
        encode_run(run_of(model(passing(), "a"), model(failing(), "b")))
    )
    with Store(store) as opened:
        assert open_run("out/b", opened).run.models == (model(failing(), "b"),)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda data: data[:200], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data.replace(b'"success"', b'"fine"'), "is damaged"),
        (
            lambda data: json.dumps(json.loads(data) | {"models": []}).encode(),
            "is damaged: it holds 0 models",
        ),
        (
            lambda data: data.replace(b'"format":1', b'"format":2'),
            "is in a newer format (2, written by ttchop 0.1.0)",
        ),
        (lambda data: b'{"format": 7, "models": "new"}', "is in a newer format (7"),
    ],
)
def test_a_damaged_or_newer_run_is_named_as_such(store, tmp_path, edit, said):
    (tmp_path / "run.json").write_bytes(edit(encode_run(run_of(passing()))))
    done = ttchop("diff", ".", ".")
    assert (done.code, f"run.json {said}" in done.err) == (2, True)


def test_a_damaged_run_in_the_store_spoils_no_other(ids, store):
    path = store / "runs" / ids[3]
    path.write_bytes(path.read_bytes()[:-9])
    done = ttchop("diff")
    assert (done.code, f"run {ids[3]} is damaged" in done.err) == (2, True)
    assert ttchop("diff", "v1.0", "nightly").code == 0


@pytest.mark.parametrize("tag", ["", "latest", "latest~2", "a b", "../x", "-x", "20260210-130301-abcd01"])
def test_bad_tags(tag):
    with pytest.raises(InputError, match="cannot be a tag"):
        check_tag(tag)


def test_runs_lists_newest_first(ids):
    lines = [" ".join(line.split()) for line in ttchop("runs").out.splitlines()]
    plugin = "mock jax-tt-plugin 0.1.3 (community build)"
    assert lines[:3] == [
        "RUN TAGS MODEL RESULT COMMIT TARGET PLUGIN",
        f"{ids[3]} - Net (model.py) 1 failure 4f0c2d1e+ {plugin}",
        f"{ids[2]} nightly Net (model.py) passed (ran) - {plugin}",
    ]
    assert (listed(), listed("-n", "1")) == (ids[::-1], [ids[3]])
    assert (
        listed("--model", "other.py")
        == listed("--model", "Other")
        == listed("latest", "--model", "Other")
        == [ids[1]]
    )


def test_runs_tags_a_run_afterwards(ids):
    assert ttchop("runs", "latest~1", "--tag", "good").code == 0
    assert listed("good") == [ids[2]]
    assert ttchop("runs", "--tag", "good").code == 2


def test_an_empty_store(store):
    assert (ttchop("runs").code, listed()) == (0, [])
    assert "the store holds no runs yet" in ttchop("diff").err


def test_a_tag_is_found_in_the_shared_cache_that_the_config_names(store, tmp_path):
    run = save(tmp_path / "ci", 1, failing(), tags=["nightly"])
    with Store(tmp_path / "ci", str(tmp_path / "shared")) as theirs:
        theirs.push()
    (tmp_path / "ttchop.toml").write_text('remote_cache = "shared"\n[models.a]\nmodel = "a.py"')
    assert ttchop("runs", "nightly", "--remote-cache", "").code == 2
    assert listed("nightly") == [run.id]
