"""Small models, and a folder to build them in. Starting the toolchain is most of a build's time, so tests
put many models into one suite."""

import json
import os
import sysconfig
import textwrap

from tests.workspace import QUICK, Workspace

GOOD = "x.abs()"
BAD = "x.cummax(-1).values"

_MODEL = """\
import os
import torch
from torch import nn
{top}

class Suspect(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, x):
{body}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Linear(32, 32, bias=False)
        self.suspect = Suspect()

    def forward(self, x):
        return self.suspect(self.before(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.ReLU()
        self.block = Block()

    def forward(self, x):
        return self.block(self.stem(x))


def load_model():
    model = Net()
{load}
    return model


def get_inputs():
    return torch.randn(32, 32)
"""


def net(body, top="", init="pass", load="pass"):
    """A model whose module `block.suspect` runs `body`: an expression, or lines that return."""

    def inside(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip(), "    " * depth)

    body = body if "return " in body else f"return {body}"
    return _MODEL.format(top=inside(top, 0), init=inside(init, 2), body=inside(body, 2), load=inside(load, 1))


def module(forward, init="pass", inputs="torch.randn(32, 32)", top="", load="return Net()"):
    """A model of one class. `forward` starts with its parameters, as in "x, y: x + y"."""
    parameters, body = textwrap.dedent(forward).strip().split(":", 1)
    body = textwrap.dedent(body).strip()
    lines = [
        "import torch\nfrom torch import nn",
        textwrap.dedent(top),
        "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()",
        textwrap.indent(textwrap.dedent(init), " " * 8),
        f"    def forward(self, {parameters}):",
        textwrap.indent(body if "return " in body else f"return {body}", " " * 8),
        f"def load_model():\n{textwrap.indent(textwrap.dedent(load), ' ' * 4)}",
        f"def get_inputs():\n    return {inputs}\n",
    ]
    return "\n".join(lines)


def failures(result):
    """A build's failures as sorted (kind, modules...)."""
    return sorted((one["kind"], *one["modules"]) for one in result["findings"] if one["fails"])


def work(result):
    """(captured, exported, tested)"""
    return tuple(result["work"][name] for name in ("captured", "modules_exported", "ops_tested"))


def install(project, **modules):
    """Installs modules for the project's commands, and returns their folder."""
    base = project.path.parent / "user"
    site = sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)})
    project.env["PYTHONUSERBASE"] = str(base)
    project.env["PYTHONPATH"] = os.pathsep.join(filter(None, [site, project.env.get("PYTHONPATH")]))
    for name, source in modules.items():
        project.write(f"{site}/{name}.py", source)
    return site


class Project(Workspace):
    def __init__(self, home):
        super().__init__(home)
        self.listed = {}

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def add(self, name, source, **options):
        """A model of the suite, in a folder of its own."""
        self.write(f"{name}/model.py", source)
        self.list(name, **options)

    def list(self, name, **options):
        """Puts a model that is written already into the suite."""
        self.listed[name] = {"model": f"{name}/model.py"} | options
        lines = []
        for listed, table in self.listed.items():
            lines += [f"[models.{listed}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        self.write("ttchop.toml", "\n".join(lines))

    def build(self, *arguments, code=1, flags=QUICK):
        return self.ttchop("build", *flags, "--json", *arguments, code=code).json()

    def analysis(self, folder="ttchop-out", name=None):
        """A model's record in the output folder."""
        models = json.loads((self.path / folder / "run.json").read_text())["models"]
        return next(model for model in models if name in (None, model["name"]))["analysis"]
