"""Reads that only the kernel or a special hook sees, and files that a load writes, through the command."""

import json
import os
import sys

import pytest

from tests.engine.project import BAD, GOOD, Project, failures, net, work

pytestmark = pytest.mark.slow

HERE = "import json, sys, tempfile\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
BY_FLAG = f"{BAD} if ON else {GOOD}"
SAVE = "import numpy, safetensors.numpy as s; s.save_file(dict(on=numpy.full(1, {})), 'w.safetensors')"
WEIGHTS = f'$PY -c "{SAVE}"'
ZIP = "mkdir -p src; cd src; echo '{}' > zipped.py; $PY -m zipfile -c ../lib.zip zipped.py"
FROM_ZIP = "sys.path.insert(0, str(HERE / 'lib.zip'))\n"
LATIN = "\"$(printf 'caf\\351.txt')\""
FAILED = [("unsupported", "block.suspect")]

# name: (the model, the setup, the change that breaks the model, the cause that --explain gives)
CHANGES = {
    "depends_link": (
        net(BY_FLAG, HERE + "ON = os.system(f'test -s {HERE}/data/sub/c') == 0"),
        f"mkdir real data; touch real/c data/{LATIN}; ln -s ../real data/sub",
        "echo true > real/c",
        "file data/sub/c changed",
    ),
    "safetensors": (
        net(
            f"{BAD} if self.on.item() else {GOOD}",
            HERE + "from safetensors.torch import load_file",
            "self.register_buffer('on', load_file(HERE / 'w.safetensors')['on'])",
        ),
        WEIGHTS.format(0),
        WEIGHTS.format(1),
        "file w.safetensors changed",
    ),
    "child_on_the_device": (
        net(f"{BAD} if x.is_xla and os.system(f'grep -q true {{HERE}}/c') == 0 else {GOOD}", HERE),
        "echo false > c",
        "echo true > c",
        "file c changed",
    ),
    "symlink": (
        net(BY_FLAG, HERE + "ON = json.loads(((HERE / 'current').resolve() / 'c.json').read_text())"),
        "mkdir v1 v2; echo false > v1/c.json; echo true > v2/c.json; ln -s v1 current",
        "ln -sfn v2 current",
        "link current points elsewhere",
    ),
    "zipimport": (
        net(BY_FLAG, HERE + FROM_ZIP + "from zipped import ON"),
        ZIP.format("ON = False"),
        ZIP.format("ON = True"),
        "file lib.zip changed",
    ),
    "zipped_function_on_the_device": (
        net(f"zipped.apply(x) if x.is_xla else {GOOD}", HERE + FROM_ZIP + "import zipped"),
        ZIP.format(f"def apply(x): return {GOOD}"),
        ZIP.format(f"def apply(x): return {BAD}"),
        "function lib.zip/zipped.py::apply changed",
    ),
    "latin1_name": (
        net(BY_FLAG, HERE + "ON = [path.read_text() for path in HERE.glob('*.txt')] == ['on\\n']"),
        f"echo off > {LATIN}",
        f"echo on > {LATIN}",
        "file caf\\xe9.txt changed",
    ),
    "download": (
        net(BY_FLAG, HERE + "(W := HERE / 'w').exists() or W.write_text('0')\nON = int(W.read_text())"),
        "",
        "echo 1 > w",
        "file w changed",
    ),
}
TEMPORARY = """
with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), folder + '/w.pt')
    model.load_state_dict(torch.load(folder + '/w.pt'))
"""


def shell(project, name, command):
    project.run("env", f"PY={sys.executable}", "sh", "-ec", f"cd {name}\n{command}")


@pytest.fixture(scope="module")
def builds(shared):
    shared.add("temp_file", net(GOOD, HERE, load=TEMPORARY))
    for name, (model, setup, _, _) in CHANGES.items():
        shared.add(name, model, **({"depends": [f"{name}/data"]} if name == "depends_link" else {}))
        shell(shared, name, setup)
    first, second = shared.build(code=0), shared.build(code=0)
    for name, (_, _, change, _) in CHANGES.items():
        shell(shared, name, change)
    return first, second, shared.build()


@pytest.mark.parametrize("name", ["temp_file", *CHANGES])
def test_one_build_without_a_note_is_followed_by_a_hit(builds, name):
    first, second, _ = builds
    assert first["models"][name]["notes"] == []
    assert work(second["models"][name]) == (False, 0, 0)


@pytest.mark.parametrize("name", CHANGES)
def test_the_change_is_noticed_and_named(builds, name):
    assert failures(builds[2]["models"][name]) == FAILED
    assert f"{name}: {CHANGES[name][3]}" in builds[2]["explain"]


def test_provenance_names_native_reads_and_names_in_latin1(shared, builds):
    assert "w.safetensors" in shared.analysis(name="safetensors")["provenance"]["files"]
    assert "caf\\xe9.txt" in shared.analysis(name="latin1_name")["provenance"]["files"]


def test_a_model_whose_own_paths_are_in_latin1(tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    (tmp_path / latin).mkdir()
    project = Project(tmp_path / latin)
    project.env["TTCHOP_CACHE_DIR"] = str(tmp_path / "store")
    project.write(f"{latin}.py", net(BAD, init="self.origin = __file__"))
    project.write(f"{latin}.txt", "")
    arguments = (f"{latin}.py", "--depends", f"{latin}.txt", "--junit", "junit.xml", "--explain")
    first = project.build(*arguments)
    assert failures(first) == FAILED and "caf\\xe9.py:12" in json.dumps(first).replace("\\\\", "\\")
    assert work(project.build(*arguments)) == (False, 0, 0)
    assert "caf\\xe9.py:12" in (project.path / "Net/summary.md").read_text().replace("\\\\", "\\")
    project.ttchop("diff", "Net", "latest")
    project.ttchop("report", "latest", "--dir", "again")
    assert "caf\\xe9.py" in project.ttchop("runs").out
