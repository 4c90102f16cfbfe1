"""The code is as docs/architecture.md says."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.engine.project import GOOD, Project, net, work
from tests.targets.machine import STAND_INS
from tests.targets.programs import ADD
from ttchop.engine.caches import keys
from ttchop.own_code import covered_modules
from ttchop.records.depths import DEPTHS, Depth
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.kinds import KINDS, Kind
from ttchop.records.options import ModelSpec
from ttchop.records.targets import TARGETS, Target

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("ttchop/**/*.py"))
}
# What an expression ends in when it holds one of a table's names.
HOLDERS = {r"(target|wanted)(\.name)?": TARGETS, "front_end": FRONT_ENDS, "depth": DEPTHS, "kind": KINDS}


def in_worker(module):
    return "worker" in module.split(".") or module == "ttchop.compat.extract"


def comparisons_of_names(source):
    """Each comparison of a target, front end, depth or kind with a literal name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            sides = [node.subject, *(case.pattern for case in node.cases)]
        else:
            continue
        parts = [part for side in sides for part in ast.walk(side)]
        literals = {part.value for part in parts if isinstance(part, ast.Constant)}
        held = [ast.unparse(part) for part in parts if isinstance(part, ast.Name | ast.Attribute)]
        for holder, table in HOLDERS.items():
            if literals & table.keys() and any(re.search(f"{holder}$", text) for text in held):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "source",
    [
        "self._target.name == 'mock'",
        "f.kind in ('crash', 'timeout')",
        "'run' != depth",
        "t.front_end == 'tt'",
    ],
)
def test_a_comparison_of_names_is_recognised(source):
    assert list(comparisons_of_names(source)) == [source]


def test_no_code_compares_a_name_from_a_table():
    assert [
        (name, one) for name, path in MODULES.items() for one in comparisons_of_names(path.read_text())
    ] == []


def test_each_depth_and_each_kind_has_its_row():
    assert (tuple(DEPTHS), tuple(KINDS)) == (Depth.__args__, Kind.__args__)


def test_code_outside_a_worker_loads_no_worker_and_nothing_heavy():
    names = [name for name in MODULES if not in_worker(name) and name != "ttchop.__main__"]
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert [name for name in loaded if name in MODULES and in_worker(name)] == []
    assert not {"torch", "jax", "jaxlib", "numpy", "ray"} & set(loaded)


def test_every_module_and_class_says_what_it_is():
    silent = [
        f"{path.relative_to(ROOT)} {getattr(node, 'name', '')}"
        for path in [*MODULES.values(), *ROOT.glob("cache/**/*.py")]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert silent == []


def test_the_page_has_the_layers_of_the_import_contract():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    section = PAGE.partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)", row) for row in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert ["__main__", *map(" | ".join, rows)] == contract["layers"]


def test_every_path_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert len(named) > 40
    assert [name for name in named if not ((ROOT / "ttchop" / name).exists() or (ROOT / name).exists())] == []


LOG_IMPORTS = """
import os, sys

class Log:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] in ("ttchop", "ttchop_cache"):
            os.write(LOG, f"{sys.orig_argv[-2]} {name}\\n".encode())

if "ttchop.workers.server" in " ".join(sys.orig_argv):
    LOG = os.open(os.environ["IMPORT_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    sys.meta_path.insert(0, Log)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front_end", "target", "depth"),
    [("dynamo", "cpu", "run"), ("tt", "mock", "compile"), ("ir", "mock", "run")],
)
def test_the_keys_cover_every_module_that_a_worker_loads(tmp_path, front_end, target, depth):
    project = Project(tmp_path)
    project.write("hook/sitecustomize.py", LOG_IMPORTS)
    path = [project.path / "hook", STAND_INS / "tenstorrent", project.env.get("PYTHONPATH", "")]
    project.env |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "IMPORT_LOG": str(tmp_path / "imports")}
    if FRONT_ENDS[front_end].from_pytorch:
        spec, given = ModelSpec(), [project.write("model.py", net(GOOD)), "--front-end", front_end]
    else:
        spec, given = ModelSpec(ir=("a",)), ["--ir", project.write("add.mlir", ADD)]
    project.build(*given, code=0, flags=("--target", target, "--depth", depth))

    loaded = {}
    for worker, module in map(str.split, (tmp_path / "imports").read_text().splitlines()):
        loaded.setdefault(worker, set()).add(module)
    exports = keys.export_code(spec, front_end)
    verdicts = keys.verdict_code(Target(name=target, arch="", plugin=None, label="", parts={}))
    assert len(loaded) == 2
    for worker, modules in loaded.items():
        assert modules - covered_modules(exports if worker in exports else verdicts) == set()


@pytest.mark.slow
def test_the_pages_target_front_end_and_option_work_with_no_other_edit(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "ttchop", copy / "ttchop", ignore=shutil.ignore_patterns("__pycache__"))
    additions = re.findall(r"^```python\n# (\S+?)(?:, in (\w+))?\n(.*?)^```", PAGE, re.M | re.S)
    assert len(additions) == 6
    for name, within, code in additions:
        file = copy / name
        if within:
            opening = re.compile(rf'^({within} = {{\n|class {within}\(.*?""".*?"""\n)', re.M | re.S)
            head, start, rest = opening.split(file.read_text())
            code = f"{head}{start}    {code}{rest}"
        file.parent.mkdir(exist_ok=True)
        file.write_text(code)
    project = Project(tmp_path)
    project.env["PYTHONPATH"] = os.pathsep.join([str(copy), project.env.get("PYTHONPATH", "")])
    project.write("model.py", net(GOOD))

    flags = ("--target", "fast-cpu", "--front-end", "autocast")
    result = project.build("model.py", code=0, flags=flags)
    assert (result["toolchain"]["target"], result["toolchain"]["front_end"]) == ("fast-cpu", "autocast")
    assert (result["evidence"], work(result)) == ("export_matched", (True, 1, 1))
    assert "bf16" in project.ttchop("ir", "root").out
    seeded = project.build("model.py", "--seed", "3", code=0, flags=flags)
    assert (seeded["explain"], work(seeded)[:2]) == (["option seed changed: 0 -> 3"], (True, 1))
