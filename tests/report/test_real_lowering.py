"""Following ops through the real compiler's IR, in the page and with `ttchop ir`."""

import re

import pytest

from tests.report.pages import expect, marked
from tests.workspace import QUICK, Workspace

pytestmark = pytest.mark.slow

MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.other_pool = nn.MaxPool2d(2), nn.MaxPool2d(4)
        self.conv, self.norm = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)
        self.mean, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(32, 8)

    def forward(self, x):
        return self.fc(self.mean(self.norm(self.conv(self.pool(x)))).flatten(1)), self.other_pool(x)


def load_model():
    return Net().eval()


def get_inputs():
    return torch.randn(1, 32, 16, 16)
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("lowering"))
    (work.path / "model.py").write_text(MODEL)
    work.ttchop("build", "model.py", *QUICK, "--dir", "out")
    return work


@pytest.mark.parametrize(
    ("module", "op", "lands", "said"),
    [
        ("fc", "dot_general", "linear", "Fused with other ops. Its work is most likely in ttnn.linear."),
        ("fc", "add", "linear", re.compile("^Most likely fused")),
        ("fc", "transpose", "linear", re.compile("^Folded away")),
        ("norm", "batch_norm_inference", "batch_norm_inference", ""),
        ("conv", "convolution", "conv2d", ""),
        ("mean", "multiply", "mean", re.compile("^Fused")),
    ],
)
def test_an_op_lands_on_what_it_became_in_ttnn(work, page, module, op, lands, said):
    page.goto(f"{(work.path / 'out/analysis_report.html').as_uri()}#module={module}")
    page.click(f"tr.op a:text-is('stablehlo.{op}')")
    expect(marked(page)).to_contain_text("ttir.")
    page.keyboard.press("]")
    expect(marked(page)).to_contain_text(f'"ttnn.{lands}"')
    expect(marked(page)).to_be_in_viewport()
    expect(page.locator("#fate")).to_have_text(said)


@pytest.mark.parametrize("module", ["pool", "other_pool"])
def test_ir_keeps_the_conversions_of_a_modules_input(work, module):
    text = work.ttchop("ir", module, "--level", "ttnn").out
    ops = [op for op in re.findall(r'"ttnn\.(\w+)"', text) if op != "deallocate"]
    assert '"ttnn.to_layout"(%arg' in text
    assert "typecast" in ops[: ops.index("max_pool2d")]
    assert ops.count("max_pool2d") == 1


def test_ir_names_the_functions_that_a_modules_ops_are_in(work):
    text = work.ttchop("ir", "norm", "--level", "ttnn").out
    helpers, _, main = text.partition("// in @main\n")
    assert "// in @main_const_eval" in helpers
    assert "ttnn.batch_norm_inference" in main
