"""Loaders in the manner of tt-forge-models, in a checkout that has another name."""

import pytest

from tests.engine.project import GOOD, net, work
from tests.models.results import FLAGS, root_inputs
from ttchop.frontends.worker.load.leading_imports import leading_imports
from ttchop.frontends.worker.load.zoo import is_loader

pytestmark = pytest.mark.slow

ZOO = "my zoo-1.0"
BASE = """
class ForgeModel:
    VARIANTS = {}

    def __init__(self, variant=None):
        assert variant is None or variant in self.VARIANTS
        self.width = self.VARIANTS.get(variant, 32)

    @classmethod
    def query_available_variants(cls):
        return cls.VARIANTS
"""
NETWORK = """
import torch

class Net(torch.nn.Linear):
    tied = False

    def tie_weights(self):
        self.tied = True

    def forward(self, x):
        assert self.tied
        return super().forward(x).abs() if self.training else super().forward(x)
"""
LOADER = """
import enum
import torch
{imports}

class Variant(enum.Enum):
    SMALL = "Small"
    WIDE = "Wide_1.5"

    def __str__(self):
        return self.value

class ModelLoader(ForgeModel):
    VARIANTS = {{Variant.SMALL: 32, Variant.WIDE: 64}}

    def load_model(self, *, dtype_override=None, **kwargs):
        assert not kwargs
        return Net(self.width, 32, dtype=dtype_override)

    def load_inputs(self, dtype_override=None, batch_size=1):
        return {{"x": torch.ones(batch_size, self.width, dtype=dtype_override)}}

    def load_inputs_decode(self, dtype_override=None, batch_size=1):
        return [torch.ones(batch_size, 1, self.width, dtype=dtype_override)]

class Prefill(ModelLoader):
    def load_inputs_prefill(self, dtype_override=None, batch_size=1, seq_len=128):
        return torch.ones(batch_size, seq_len, self.width, dtype=dtype_override)
"""
# The model runs into a library that is not the one which it is written for.
FAILS_IN_FORWARD = """from ...base import ForgeModel
from tools.net import Net
import os, sys, types
assert os.environ["USE_HUB_KERNELS"] == "NO"  # before any library is imported
sys.modules["transformers"] = library = types.ModuleType("transformers")
library.__version__ = "9.0"
Net.forward = lambda self, x: library.removed(x)
"""
IMPORTS = {
    "newer": FAILS_IN_FORWARD,
    "pinned": FAILS_IN_FORWARD,
    "relative": "from ...base import ForgeModel\nfrom .net import Net, Net as load_model",
    "absolute": "from third_party.tt_forge_models.base import ForgeModel\n"
    "from tt_forge_models.tools.net import Net",
    "lacking": "from ...base import ForgeModel\nfrom tools.net import Net\nimport not_installed_anywhere",
}
# A model's folder and options, and then its inputs.
BUILT = {
    "default": ("relative", {}, "1x32 bfloat16"),
    "variant": ("absolute", {"variant": "Wide_1.5"}, "1x64 bfloat16"),
    "float32": ("absolute", {"dtype": "float32", "no_weights": True}, "1x32 float32"),
    "training": ("relative", {"backward": True}, "2x32 bfloat16"),
    "decode": ("relative", {"phase": "decode"}, "1x1x32 bfloat16"),
    "prefill": ("absolute", {"phase": "prefill"}, "1x128x32 bfloat16"),
}
REFUSED = {
    "no_variant": ("relative", {"variant": "Huge"}, ["no variant 'Huge'. It has: Small, Wide_1.5"]),
    "lacking": (
        "lacking",
        {},
        [
            "needs the module not_installed_anywhere",
            "pytorch/requirements.txt'",
            "--no-deps -r ",
            "--no-deps --no-build-isolation -r ",
        ],
    ),
    "newer_library": (
        "newer",
        {},
        ["transformers 5.5.1, and this is 9.0", "pip install transformers==5.5.1"],
    ),
    "pinned_library": ("pinned", {}, ["pytorch/requirements.txt'"]),
}


@pytest.fixture(scope="module")
def results(shared):
    shared.write(f"{ZOO}/__init__.py", "")
    shared.write(f"{ZOO}/base.py", BASE)
    for folder in ("tools", "relative/pytorch"):
        shared.write(f"{ZOO}/{folder}/net.py", NETWORK)
    shared.write(f"{ZOO}/relative/pytorch/__init__.py", "from .loader import ModelLoader")
    shared.write(f"{ZOO}/absolute/__init__.py", "import what_only_a_sibling_needs")
    for kind in ("", ".nodeps", ".nodeps.nobuildisolation"):
        shared.write(f"{ZOO}/lacking/pytorch/requirements{kind}.txt", "not-installed-anywhere")
    shared.write(f"{ZOO}/pinned/pytorch/requirements.txt", "transformers==4.57.1")
    for folder, imports in IMPORTS.items():
        shared.write(f"{ZOO}/{folder}/pytorch/loader.py", LOADER.format(imports=imports))
    for name, (folder, options, _) in (BUILT | REFUSED).items():
        shared.list(name, model=f"{ZOO}/{folder}/pytorch/loader.py", **options)
    shared.write("own/loader.py", net(GOOD, top="class ModelLoader: ..."))
    shared.list("own", model="own/loader.py")
    shared.list("own_variant", model="own/loader.py", variant="Small")
    return shared.build(code=2, flags=FLAGS)["models"]


@pytest.mark.parametrize("name", BUILT)
def test_a_loader_gives_the_model_and_the_inputs_that_were_asked_for(shared, results, name):
    assert results[name]["passed"], results[name]
    analysis = shared.analysis(name=name)
    assert root_inputs(analysis) == [BUILT[name][2]]
    assert analysis.get("weightless", False) == ("no_weights" in BUILT[name][1])
    ops = {test["program"]["op"] for test in analysis["tests"].values()}
    assert ("stablehlo.abs" in ops) == (name == "training")


@pytest.mark.parametrize("name", REFUSED)
def test_a_loader_that_cannot_be_built_says_what_to_do(results, name):
    for words in REFUSED[name][2]:
        assert words in results[name]["error"]
    assert ("5.5.1" in results[name]["error"]) == (name == "newer_library")


def test_a_file_with_its_own_functions_is_no_loader_whatever_its_name(shared, results):
    assert results["own"]["passed"] and not is_loader(str(shared.path / "own/loader.py"))
    assert "--variant is not for a file with its own functions" in results["own_variant"]["error"]


def test_only_the_imports_before_the_zoos_own_are_made_ahead(shared, results):
    for folder in IMPORTS:
        file = shared.path / ZOO / folder / "pytorch/loader.py"
        assert leading_imports(str(file), lambda _, file=file: file.read_bytes()) == [
            "import enum",
            "import torch",
        ]


def test_each_variant_has_its_own_runs_and_an_edit_to_the_checkout_is_noticed(shared, results):
    def build(variant):
        loader = f"{ZOO}/absolute/pytorch/loader.py"
        given = ("--variant", variant, "--arg", "batch=3", "--dir", "out")
        return shared.build(loader, *given, code=0, flags=FLAGS)

    build("Small")
    assert root_inputs(shared.analysis("out")) == ["3x32 bfloat16"]
    build("Wide_1.5")
    assert "has only 1 run" in shared.ttchop("diff", code=2).err
    assert "(loader.py, Wide_1.5)" in shared.ttchop("runs").out
    assert work(build("Small")) == (False, 0, 0)
    shared.write(f"{ZOO}/tools/net.py", NETWORK.replace("else super()", "else -super()"))
    assert work(build("Small"))[:2] == (True, 1)
