"""The manual's commands and examples run, its links lead somewhere, and its references are complete."""

import os
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import typer

from tests.engine.project import Project
from ttchop.cli.app import make_app
from ttchop.config import toml
from ttchop.deps.installed import package_file
from ttchop.records.machines import MACHINES, mesh_text
from ttchop.records.options import OPTIONS, KnownFailure, Options, flag_of

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
CONFIGURATION = ROOT / "docs/configuration.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
# What a reader would put in, and what we put in.
PLACEHOLDERS = {
    "s3://team/ttchop": "$PWD/shared",
    "FINDING": "*",
    " | dot -Tsvg": "",
    "[--dir OUT] [--root-only]": "--dir OUT --root-only",
    """'ttchop_op {"format":1,…}'""": '"$(grep -m1 ^ttchop_op.*reduce_window build.log)"',
}
# These need a card, a network, a desktop or a person. Their flags are still checked.
NOT_RUN = re.compile(
    r"^(pip|make|xdg-open|git) |\bray\b|://|ttchop (watch|setup)|repro_ttnn\.py|--target (device|sim)"
    r"|--harness|--system-desc|--arch wormhole|--self-test|\bhf:",
    re.I,
)
_FAILED = r"(?m)^FAILED  .*\b1 failure"
# The compiler prints the cause, and Python sees only a code.
_RAISED = (
    r"error: failed to legalize operation 'stablehlo.reduce_window'\n"
    r".*\nTraceback .*\n(  .*\n)+RuntimeError: .*Error code: 13"
)
# The model has a failure. A row has a pattern for a command, its exit code, and a pattern for what it must
# print. The first row that matches counts, and a command that matches none must exit with 0.
OUTCOMES = [
    (r"^pytest .* -k dot_general", 0, r"\b1 passed"),  # it selects only an op that passes
    (r"^pytest ", 1, r"(?m)^FAILED .*reduce_window"),
    (r"^ttchop --model-path ", 0, _FAILED),  # the original's interface exits with 0 once it has a report
    (r"\bttchop build\b", 1, _FAILED),
    (r"\bttchop replay ", 1, r"unsupported, fails the same way"),
    (r"^python \S+/repro_torch.py", 1, _RAISED),  # a reproducer shows the failure by raising it
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for placeholder, value in PLACEHOLDERS.items():
        text = text.replace(placeholder, value)
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    return [line for line in lines if line]


def flags_of(command):
    own = {flag for parameter in command.params for flag in parameter.opts}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def table_rows(page):
    """Returns the cells of each table row, by the name in backticks that is its first cell."""
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", page.read_text(), re.M)
    return [(name, [cell.strip() for cell in rest.split("|")]) for name, rest in rows]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                target
            )


def test_every_flag_of_a_ttchop_command_exists():
    known = flags_of(typer.main.get_command(make_app())) | {"--help"}
    shown = [line for page in PAGES for line in re.findall(r"(?<!-)\bttchop [^`#|\n]*", page.read_text())]
    used = {flag for line in shown for flag in re.findall(r"--[a-z-]+", line)}
    assert len(used) > 20 and used <= known


def test_the_readme_leads_to_every_page():
    linked = {ROOT / name for name in re.findall(r"\]\(([\w/-]+\.md)\)", README.read_text())}
    assert set(PAGES) - linked == {README}


def test_the_reference_has_every_key_of_ttchop_toml():
    listed = Counter(name for name, _ in table_rows(CONFIGURATION))
    # `module` is both an option and a key of a known failure, and needs a row as each.
    keys = Counter([*toml._TOP_KEYS, *toml._MODEL_KEYS, *OPTIONS, *KnownFailure.__struct_fields__])
    assert not keys - listed


@pytest.mark.parametrize("name", OPTIONS)
def test_the_reference_has_an_options_flag_and_default(name):
    flag, default, _ = next(cells for key, cells in table_rows(CONFIGURATION) if key == name)
    assert flag.strip("`").split()[0] == flag_of(name)
    match getattr(Options(), name):
        case bool() | str() as value:
            assert default == f"`{str(value).lower()}`"
        case float() as value:
            assert default == f"`{value:g}`"


def test_the_references_have_every_flag_of_build():
    text = CONFIGURATION.read_text() + (ROOT / "docs/commands.md").read_text()
    build = typer.main.get_command(make_app()).commands["build"]
    assert not {flag for flag in flags_of(build) if flag.startswith("-")} - set(
        re.findall(r"`(-[\w-]+)", text)
    )


@pytest.mark.parametrize("name", ["configuration.md", "known-failures.md", "suites.md"])
def test_an_example_of_ttchop_toml_is_valid(tmp_path, name):
    (tmp_path / "ttchop.toml").write_text(blocks(ROOT / "docs" / name, "toml")[0])
    assert toml.load_config(tmp_path / "ttchop.toml").models


def runnable_commands(page):
    return [line for line in commands(page) if not NOT_RUN.search(line)]


# Ray's own defaults reach out to the network, so tests/cluster starts that page's cluster in its own way.
RUNNABLE = [page for page in PAGES if runnable_commands(page) and page.name != "cluster.md"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A project with all that the docs take for granted, and a copy of its folder and store."""
    project = Project(tmp_path_factory.mktemp("reader"))
    project.write("model.py", blocks(README, "python")[0])
    project.write("ttchop.toml", '[models.small]\nmodel = "model.py"\ndepth = "fit"')
    project.ttchop("build", "model.py", "--depth", "fit", "--dir", "other/out", "--tag", "nightly", code=1)
    program = next(project.path.glob("other/out/repro/*/stablehlo.mlir")).read_text()
    for name in ("a.mlir", "b.mlirbc", "collected_irs/net/irs/shlo_compiler_0.mlir"):
        project.write(name, program)
    (project.path / "new").mkdir()
    os.symlink(package_file("jax_plugins/libtt/libtt.so"), project.path / "new/libtt.so")
    copy = tmp_path_factory.mktemp("prepared")
    shutil.copytree(project.path.parent, copy, symlinks=True, dirs_exist_ok=True)
    return project, copy


@pytest.fixture
def reader(prepared):
    """The project as it was prepared. The copy goes back to the same place, as build keys hold paths."""
    project, copy = prepared
    shutil.rmtree(project.path.parent)
    shutil.copytree(copy, project.path.parent, symlinks=True)
    return project


def check_commands(project, lines):
    """Runs the lines in one shell, and checks the exit code and the output of each."""
    with tempfile.TemporaryDirectory() as results:
        script = "".join(
            f"{{ {line}\n}} > {results}/{index}.out 2>&1; echo $? > {results}/{index}.code\n"
            for index, line in enumerate(lines)
        )
        project.run("bash", "-o", "pipefail", "-c", script)
        for index, line in enumerate(lines):
            printed = Path(results, f"{index}.out").read_text()
            for log in re.findall(r"2> *([\w./]+)", line):
                printed += (project.path / log).read_text()
            check_outcome(line, int(Path(results, f"{index}.code").read_text()), printed)


def check_outcome(line, code, printed):
    right_code, output = next((row[1:] for row in OUTCOMES if re.search(row[0], line)), (0, ""))
    rest, found = re.subn(output, "", printed, count=1)
    shown = f"{line}\n{printed}"
    assert "Traceback" not in rest and "a fault in ttchop" not in rest, f"it crashed: {shown}"
    assert code == right_code, f"it exited with {code}: {shown}"
    assert found, f"it does not print {output}: {shown}"


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_commands_run(reader, page):
    check_commands(reader, runnable_commands(page))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("python -c 'raise KeyError'", "it crashed"),
        ("python -c 'raise KeyError' 2> build.log || true", "it crashed"),
        ("cat out/issue.md", "it exited with 1"),
        ("cat out/issue.md | sort", "it exited with 1"),
        ("ttchop build absent.py", "it exited with 2"),
        ("ttchop build --help", "it exited with 0"),
        ("cat absent.py && ttchop build absent.py", "it does not print .*FAILED.*"),
        ("python repro/repro_torch.py", "it crashed"),
    ],
)
def test_a_command_that_goes_wrong_is_noticed(tmp_path, line, complaint):
    project = Project(tmp_path)
    project.write("repro/repro_torch.py", "raise RuntimeError('a fault of the script itself')")
    with pytest.raises(AssertionError, match=f"^{complaint}: "):
        check_commands(project, ["true", line, "true"])


@pytest.mark.slow
def test_the_readmes_model_gives_the_readmes_output(reader):
    printed = reader.ttchop("build", "model.py", "--depth", "fit", code=1).out.splitlines()
    assert not set(blocks(README, "text")[0].splitlines()) - {"...", *printed}


@pytest.mark.slow
def test_the_python_examples_run(reader):
    reader.write("example.py", blocks(ROOT / "docs/models.md", "python")[0])
    assert reader.build("example.py", code=0)["passed"]
    assert not reader.run("python", "-c", blocks(ROOT / "docs/python.md", "python")[0]).out


def test_the_manual_lists_each_machine_as_the_table_has_it():
    rows = (
        f"| `{name}` | {info.chips} {info.arch.capitalize()} | {', '.join(map(mesh_text, info.meshes))} |"
        f" {mesh_text(info.cores)} | {info.usable_bytes / 2**30:.1f} |"
        for name, info in MACHINES.items()
    )
    assert "\n".join(rows) in (ROOT / "docs/machines.md").read_text()
