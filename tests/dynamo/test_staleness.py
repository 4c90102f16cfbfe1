"""Each change here shows only under torch.compile, in code that dynamo reads or runs on fake tensors."""

import pytest

from tests.engine.project import BAD, GOOD, failures, net, work

pytestmark = pytest.mark.slow

CHOICE = f"{BAD} if settings.ON and x.is_xla else {GOOD}"
CUSTOM_OP = f"""
import settings
@torch.library.custom_op("mine::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x
negate.register_fake(torch.empty_like)
negate.register_autograd(lambda context, x: {CHOICE})
"""
KERNEL = f"""
import settings
kernels = torch.library.Library("aten", "IMPL")
def choose(x):
    return {CHOICE}
"""
PY_IMPL = "torch.ops.aten.sin.default.py_impl(torch._C.DispatchKey.AutogradXLA)"
# name -> a model that reads settings.ON
MODELS = {
    "compiled_branch": net(f"({CHOICE}) if torch.compiler.is_compiling() else {GOOD}", "import settings"),
    "function_in_the_graph": net(
        "choose(x)", f"import settings\n@torch.compiler.allow_in_graph\ndef choose(x):\n    return {CHOICE}"
    ),
    "constant_result": net(
        f"{BAD} if x.is_xla and on() else {GOOD}",
        "import settings\n@torch.compiler.assume_constant_result\ndef on():\n    return settings.ON",
    ),
    "parametrization": net(
        "self.layer(x)",
        f"import settings\nclass Choose(nn.Module):\n    def forward(self, x):\n        return {CHOICE}",
        "self.layer = nn.Linear(32, 32)\n"
        "nn.utils.parametrize.register_parametrization(self.layer, 'weight', Choose())",
    ),
    "gradient_of_a_custom_op": net("negate(x)", CUSTOM_OP),
    "kernel_for_xla": net("x.sin()", KERNEL + 'kernels.impl("sin", choose, "AutogradXLA")'),
    "python_kernel": net("-x.sin()", KERNEL + f"{PY_IMPL}(choose)"),
    "new_python_kernel": net("2 * x.sin()", KERNEL + f"if settings.ON: {PY_IMPL}(choose)"),
    "patched_function_of_a_layer": net(
        "self.layer(x)",
        f"import settings\nnn.functional.softsign = lambda x: {CHOICE}",
        "self.layer = nn.Softsign()",
    ),
    "function_that_a_layer_holds": net(
        "self.layer(x)",
        f"import settings\ndef choose(x):\n    return {CHOICE}",
        "self.layer = nn.TransformerEncoderLayer(32, 1, 32, activation=choose)",
    ),
}
# These change the graph breaks alone.
SWITCHES = {
    "setting": net("x * x.max().item()", "import settings\ntorch._dynamo.config.disable = bool(settings.ON)"),
    "mark": net(
        "-torch.sin(x)", "import settings\nif settings.ON: torch._dynamo.disallow_in_graph(torch.sin)"
    ),
}


@pytest.fixture(scope="module")
def builds(shared):
    found = []
    for on in (0, 1):
        for name, source in (MODELS | SWITCHES).items():
            shared.add(name, source, root_only=True, backward=name.startswith("gradient"))
            shared.write(f"{name}/settings.py", f"ON = {on}")
        found.append(shared.build(code=on)["models"])
    return found


@pytest.mark.parametrize("name", MODELS)
def test_the_change_is_noticed(builds, name):
    assert [kind for kind, *_ in failures(builds[1][name])] == ["unsupported"]


def test_a_comment_costs_no_export(shared, builds):
    for name, source in (MODELS | SWITCHES).items():
        shared.write(f"{name}/model.py", f"# a comment\n{source}")
    assert work(shared.build()) == (True, 0, 0)


@pytest.mark.parametrize("name", SWITCHES)
def test_what_the_model_tells_dynamo_is_noticed(builds, name):
    assert builds[0][name]["graph_breaks"] != builds[1][name]["graph_breaks"]


def test_the_variable_that_the_backend_reads_is_in_the_key(shared):
    attention = "nn.functional.scaled_dot_product_attention(*[x.bfloat16()[None, None]] * 3, x > 0)"
    shared.write("attention.py", net(attention))
    for on in ("", "1"):
        shared.env["TT_XLA_CATCH_BOOL_MASK_SDPA"] = on
        assert work(shared.build("attention.py", code=0))[:2] == (True, 1)
        assert (
            "tenstorrent.scaled_dot" in shared.ttchop("ir", "full_model", "--level=stablehlo").out
        ) == bool(on)
    del shared.env["TT_XLA_CATCH_BOOL_MASK_SDPA"]
    for on in ("1", ""):
        shared.write(
            "attention.py", f"import os\nos.environ['TT_XLA_CATCH_BOOL_MASK_SDPA'] = {on!r}\n{net(attention)}"
        )
        assert work(shared.build("attention.py", code=0))[:2] == (True, 1)
