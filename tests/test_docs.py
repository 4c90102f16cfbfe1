"""The docs' commands run, and their flags and links exist."""

import os
import re
from pathlib import Path

import pytest
import typer

from tests.engine.project import BAD, Project, net
from ttchop.cli.app import make_app
from ttchop.deps.installed import package_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What a reader would put in, and what we put in.
PLACEHOLDERS = {
    "s3://team/ttchop": "$PWD/shared",
    "FINDING": "*",
    "encoder.layer.0": "block.before",
    " | dot -Tsvg": "",
    "[--dir OUT] [--root-only]": "--dir OUT --root-only",
    """'ttchop_op {"format":1,…}'""": '"$(grep -m1 ttchop_op build.log)"',
}
# These need a card, a network, a desktop or a person. Their flags are still checked.
NOT_RUN = re.compile(
    r"^(pip|make|xdg-open|git) |\bray\b|://|ttchop watch|--target (device|sim)|--harness|--system-desc", re.I
)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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


# Ray's own defaults reach out to the network, so tests/cluster starts that page's cluster in its own way.
RUNNABLE = [page for page in PAGES if commands(page) and page.name != "cluster.md"]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A folder with all that the docs take for granted."""
    project = Project(tmp_path_factory.mktemp("reader"))
    for name in ("model.py", "net.py"):
        project.write(name, net(BAD))
    project.write("ttchop.toml", '[models.net]\nmodel = "model.py"')
    project.ttchop("build", "model.py", "--dir", "other/out", "--tag", "nightly", code=1)
    program = next(project.path.glob("other/out/repro/*/stablehlo.mlir")).read_text()
    for name in ("a.mlir", "b.mlirbc", "collected_irs/net/irs/shlo_compiler_0.mlir"):
        project.write(name, program)
    (project.path / "new").mkdir()
    os.symlink(package_file("jax_plugins/libtt/libtt.so"), project.path / "new/libtt.so")
    return project


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_commands_run(reader, page):
    lines = [line for line in commands(page) if not NOT_RUN.search(line)]
    # Exit code 1 is the model's failure, which they are there to show.
    script = "".join(f"echo + {index}; {line}\n[ $? -le 1 ] || exit 9\n" for index, line in enumerate(lines))
    done = reader.run("sh", "-c", script)
    assert "a fault in ttchop" not in done.err and "not found" not in done.err


@pytest.mark.slow
def test_the_python_examples_run(reader):
    reader.write("example.py", blocks(ROOT / "docs/commands.md", "python")[0])
    assert reader.build("example.py", code=0)["passed"]
    assert not reader.run("python", "-c", blocks(ROOT / "docs/python.md", "python")[0]).out
