"""The ways in which real models are called and put together."""

import pytest

from tests.engine.project import BAD, failures, module, net

pytestmark = pytest.mark.slow

PARTS = f"""
class Bad(nn.Module):
    def forward(self, x):
        return {BAD}

class Pick(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act
    def forward(self, x):
        return self.act(x)

class WideIsBad(nn.Module):
    def forward(self, x):
        return {BAD} if x.shape[-1] > 32 else -x

class Masked(nn.Module):
    def forward(self, x, mask=None, *, scale=1):
        return x * scale if mask is None else (x * mask).cummax(-1).values

class Cache:
    def __init__(self):
        self.keys = []

class Attend(nn.Module):
    def forward(self, x, cache):
        cache.keys.append(x)
        return torch.cat(cache.keys).cummax(-1).values if len(cache.keys) == 2 else -x

class Bump(nn.Module):
    def forward(self, x):
        x.add_(1)
"""
PAIR = "torch.randn(32, 32), torch.randn(32, 32)"


def model(forward, init="pass", **rest):
    return module(forward, init, top=PARTS, **rest)


PASSING = {
    "tuple": model("a, b: a - b", inputs=PAIR),
    "list": model("a, b: a - b", inputs=f"[{PAIR}]"),
    "whole_list": model("pair: pair[0] - pair[1]", inputs=f"[{PAIR}]"),
    "by_name": model(
        "ids, mask=None, types=None: ids.float().cummax(-1).values if mask is not None else ids + types",
        inputs="{'types': torch.ones(32, 32).long(), 'ids': torch.ones(32, 32).long()}",
    ),
    "tokenizer": module(
        "input_ids, attention_mask: self.embed(input_ids) * attention_mask[..., None]",
        "self.embed = nn.Embedding(64, 32)",
        "UserDict(input_ids=torch.ones(1, 32).long(), attention_mask=torch.ones(1, 32).long())",
        "from collections import UserDict",
    ),
    "scalar_input": model("x, t: x * t", inputs="torch.randn(32, 32), torch.tensor(2.0)"),
    "in_place": model(
        "x:\n self.bump(x)\n return self.act(x)", "self.bump = Bump()\nself.act = nn.ReLU(True)"
    ),
    "tensor_attribute": model("x: x * self.stride", "self.stride = torch.tensor([8.0] * 32)"),
    "prints": model("x:\n print('{noise')\n __import__('os').write(1, b'native')\n return -x"),
    "dropout": model("x: self.drop(x) + torch.rand_like(x)", "self.drop = nn.Dropout()"),
    "item": model("x: x * 2 if x.abs().sum().item() > 0 else x.cummax(-1).values"),
    "tolist": model("x: x[: torch.tensor([1, 2], device=x.device).add(1).tolist()[1]] + 1"),
    "to_the_host": model(
        "x:\n print(x + 1)\n return torch.from_numpy(x.abs().cpu().numpy()).to(x.device) * 2"
    ),
    "index_argument": model("x, ids: x.index_select(0, ids)", inputs="torch.randn(32, 32), torch.arange(4)"),
    "meta": model(
        "x: self.layer(x)", "self.layer = nn.Linear(32, 32, device='meta')", inputs="torch.randn(32, 32)"
    ),
    "lazy": model("x: self.layer(x)", "self.layer = nn.LazyLinear(32)"),
    "hooked": model(
        "x: self.act(x)", "self.act = nn.ReLU()\nself.act.register_forward_hook(lambda m, i, o: -o)"
    ),
    "hooks_itself_once": model(
        """x:
        if self.fresh:
            self.act.register_forward_hook(lambda m, i, out: out[:, 16:])
        self.fresh = False
        return self.act(x) + x[:, :16]""",
        "self.act = nn.ReLU()\nself.fresh = True",
    ),
    "compiled": model("x: x + 1", load="return torch.compile(Net())"),
    "encoder": model(
        "x: self.layer(x)",
        "self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)",
        inputs="torch.randn(1, 32, 32)",
    ),
    "gru": model("x: self.layer(x)", "self.layer = nn.GRU(32, 32)", inputs="torch.randn(2, 1, 32)"),
    "own_gradient": model("x: torch.func.grad(lambda one: one.sin().sum())(x)"),
    "branch_not_taken": model(f"x: torch.cond(x.abs().sum() > 0, torch.neg, lambda x: {BAD}, (x,))"),
    "pooling": model(
        "x: torch.einsum('bchw->bc', self.pool(x))",
        "self.pool = nn.MaxPool2d(2)",
        inputs="torch.randn(1, 32, 8, 8)",
    ),
}
FAILING = {
    "two_shapes": (model("x: (self.m(x.repeat(1, 2)), self.m(x))", "self.m = WideIsBad()"), ["m"]),
    "two_shapes_reversed": (model("x: (self.m(x), self.m(x.repeat(1, 2)))", "self.m = WideIsBad()"), ["m"]),
    "alike_but_for_a_child": (
        model("x: self.b(self.a(x))", "self.a = Pick(nn.ReLU())\nself.b = Pick(Bad())"),
        ["b.act"],
    ),
    "alike_but_for_a_function": (
        model("x: self.b(self.a(x))", f"self.a = Pick(torch.relu)\nself.b = Pick(lambda x: {BAD})"),
        ["b"],
    ),
    "optional_mask": (
        model("x: self.m(x, scale=2) + self.n(x, mask=x)", "self.m = Masked()\nself.n = Masked()"),
        ["n"],
    ),
    "cache_object": (
        model(
            "x:\n cache = Cache()\n return [layer(x, cache) for layer in self.layers]",
            "self.layers = nn.ModuleList(Attend() for _ in range(3))",
        ),
        ["layers.1"],
    ),
    "shared": (model("x: self.b(self.a(x))", "self.a = self.b = Bad()"), ["a", "b"]),
    "sequential": (model("x: x", load="return nn.Sequential(nn.ReLU(), nn.Sequential(Bad()))"), ["1.0"]),
    "forty_layers": (
        model("x: self.layers(x)", "self.layers = nn.Sequential(*(Pick(Bad()) for _ in range(40)))"),
        [f"layers.{index}.act" for index in range(40)],
    ),
    "before_item": (model(f"x: x * {BAD}.sum().item()"), ["full_model"]),
    "after_item": (model(f"x: {BAD} if x.abs().sum().item() > 0 else x"), ["full_model"]),
    "own_op": (model(f"x: self.act({BAD})", "self.act = nn.ReLU()"), ["full_model"]),
    "in_a_hook": (
        model(
            "x: self.act(x)", f"self.act = nn.ReLU()\nself.act.register_forward_hook(lambda m, i, x: {BAD})"
        ),
        ["act"],
    ),
    "branch_taken": (
        model("x: torch.cond(x.abs().sum() > 0, self.m, torch.neg, (x,))", "self.m = Bad()"),
        ["m"],
    ),
    "loop_body": (
        model(
            "x: torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, self.m(x)), (x.new_zeros(()), x))",
            "self.m = Bad()",
        ),
        ["m"],
    ),
    "only_on_xla": (model(f"x: {BAD} if x.device.type == 'xla' else -x"), ["full_model"]),
}


@pytest.fixture(scope="module")
def results(shared):
    for name, source in PASSING.items():
        shared.add(name, source, all_modules=True)
    for name, (source, _) in FAILING.items():
        shared.add(name, source)
    shared.add("never_called", model("x: self.act(x)", "self.act = nn.ReLU()\nself.spare = Bad()"))
    shared.add("descent", net(BAD))
    shared.add("inherits", net("-x"))
    shared.add("root_only", net(BAD), root_only=True)
    shared.add("root_only_sequential", FAILING["sequential"][0], root_only=True)
    shared.add("subtree", net(BAD), module="stem")
    shared.add("cast", net("-x"), dtype="bfloat16")
    shared.add("allowed", net("torch.fmax(x, -x)"), allow_fallback=True)
    return shared.build()["models"]


@pytest.mark.parametrize("name", PASSING)
def test_a_sound_model_passes_with_each_module_tested(results, name):
    result = results[name]
    assert (result["passed"], result["evidence"], result["findings"]) == (True, "compiled", [])
    assert result["modules"]["full_model"] == "success"


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_is_one_finding_at_the_deepest_modules(results, name):
    assert failures(results[name]) == [("unsupported", *FAILING[name][1])]
    assert {results[name]["modules"][path] for path in FAILING[name][1]} == {"failed"}


def test_forty_layers_cost_the_exports_of_one(results):
    work = results["forty_layers"]["work"]
    assert work["modules_exported"] + work["modules_reused"] == 3


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("descent", ["failed", "success", "failed", "success", "failed"]),
        ("inherits", ["success", *["inherited_success"] * 4]),
        ("root_only", ["failed", *["skipped"] * 4]),
        ("subtree", ["skipped", "success", *["skipped"] * 3]),
        ("never_called", ["success", "inherited_success", "skipped"]),
        ("sequential", ["failed", "success", "failed", "failed"]),
        ("root_only_sequential", ["failed", *["skipped"] * 3]),
    ],
)
def test_statuses(results, name, statuses):
    assert list(results[name]["modules"].values()) == statuses


def test_dtype_casts_weights_and_inputs(shared, results):
    tests = shared.analysis(name="cast")["tests"].values()
    assert {tensor["dtype"] for test in tests for tensor in test["program"]["inputs"]} == {"bf16"}


def test_weights_are_marked_as_parameters(shared, results):
    graph = next(
        test
        for test in shared.analysis(name="inherits")["tests"].values()
        if test["program"]["op"] == "graph"
    )
    assert [tensor.get("role", "input") for tensor in graph["program"]["inputs"]] == ["input", "parameter"]


def test_an_allowed_fallback_is_listed_and_fails_nothing(results):
    assert results["allowed"]["passed"]
    assert [(one["kind"], one["torch_op"]) for one in results["allowed"]["findings"]] == [
        ("cpu_fallback", "aten::fmax")
    ]
