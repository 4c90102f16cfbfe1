"""The export sees the model that `to(device)` gives: its classes, `requires_grad`, and kept losses."""

import os

import pytest

from tests.engine.project import BAD, GOOD, module, work
from tests.targets.machine import STAND_INS

pytestmark = pytest.mark.slow

CLASSES = """
class Monotone(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*(x.cummax(-1).values if isinstance(x, cls) else x for x in args))
        return super().__torch_function__(func, types, args, kwargs or {})

class Plain(torch.Tensor):
    pass

class Marked(nn.Parameter):
    pass

class Packed(torch.Tensor):
    def __new__(cls, raw, steep=True):
        return torch.Tensor._make_wrapper_subclass(cls, raw.shape, dtype=raw.dtype, device=raw.device)
    def __init__(self, raw, steep=True):
        self.raw, self.steep = raw, steep
    def __repr__(self):
        return "Packed"
    def __tensor_flatten__(self):
        return ["raw"], self.steep
    @staticmethod
    def __tensor_unflatten__(inner, steep, size, stride):
        return Packed(inner["raw"], steep)
    def unpacked(self):
        return self.raw.cummax(-1).values if self.steep else self.raw.abs()
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return Packed(func(args[0].raw, **(kwargs or {})), args[0].steep)
        return func(*(one.unpacked() if isinstance(one, cls) else one for one in args), **(kwargs or {}))

class Stuck(Plain):
    def to(self, *args, **kwargs):
        return self

class Refusing(Plain):
    def to(self, *args, **kwargs):
        raise NotImplementedError("only for the CPU")

def values():
    return torch.randn(32, 32)

def marked(tensor):
    tensor.steep = True
    return tensor
"""
LINEAR = "x: nn.functional.linear(x, self.w)"
WEIGHT = "self.w = nn.Parameter({}, requires_grad=False)"
BUFFER = "self.register_buffer('w', {})"
TRAINED = "self.w = nn.Parameter(values())"


def model(forward, init=TRAINED, inputs="values()"):
    return module(forward, init, inputs, top=CLASSES)


def bad_if(condition, *rest):
    return model(f"x: {BAD} if {condition} else {GOOD}", *rest)


FOUND = {
    "function_weight": model(LINEAR, WEIGHT.format("values().as_subclass(Monotone)")),
    "function_layer": model(
        "x: self.layer(x)",
        "self.layer = nn.Linear(32, 32)\nself.layer.weight = nn.Parameter(values().as_subclass(Monotone))",
    ),
    "function_buffer": model(LINEAR, BUFFER.format("values().as_subclass(Monotone)")),
    "function_input": model(LINEAR, inputs="values().as_subclass(Monotone)"),
    "wrapper_weight": model(LINEAR, WEIGHT.format("Packed(values())")),
    "wrapper_buffer": model(LINEAR, BUFFER.format("Packed(values())")),
    "wrapper_input": model(LINEAR, inputs="Packed(values())"),
    "nested_wrapper": model(LINEAR, WEIGHT.format("Packed(Packed(values()), steep=False)")),
    "wrapped_result": model(f"x: Packed({BAD})"),
    "parameter_class": bad_if("isinstance(self.w, Marked)", "self.w = Marked(values())"),
    "attribute": bad_if("x.steep", "pass", "marked(values().as_subclass(Plain))"),
    "trained_weight": bad_if("self.w.requires_grad"),
    "frozen_weight": bad_if("not self.w.requires_grad", WEIGHT.format("values()")),
    "trained_buffer": bad_if("self.w.requires_grad", BUFFER.format("values().requires_grad_()")),
    "trained_input": bad_if("x.requires_grad", "pass", "values().requires_grad_()"),
}
WEIGHTLESS = ("wrapper_weight", "parameter_class")
HEALTHY = {
    "good_wrapper": model(LINEAR, WEIGHT.format("Packed(values(), steep=False)")),
    "good_subclass": model(LINEAR, WEIGHT.format("values().as_subclass(Plain)")),
}
UNMOVED = {
    "stuck": ("values().as_subclass(Stuck)", "leaves a tensor of the class Stuck on the host"),
    "refusing": ("values().as_subclass(Refusing)", "only for the CPU"),
    "sparse": ("values().to_sparse()", "XLA has no sparse"),
}

ROUNDS = """
class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()
    @staticmethod
    def backward(ctx, x):
        return x.cummax(-1).values
LOSSES = []
"""
LAYERS = "self.side, self.head, self.held = nn.Linear(32, 32), nn.Linear(32, 32), {}"


def keeps(statement):
    body = f"x:\n loss = Round.apply(self.side(x)).sum((0, 1))\n {statement}\n return self.head(x)"
    return module(body, LAYERS, top=ROUNDS)


KEPT = {
    "loss_attribute": keeps("self.loss = loss\n print(loss.item())"),
    "loss_in_a_dict": keeps("self.held['losses'] = [loss]"),
    "loss_in_a_child": keeps("self.side.loss = loss"),
    "loss_in_a_global": keeps("LOSSES.append(loss)"),
}
LOADER = """
import torch
class ModelLoader:
    def __init__(self, variant=None):
        pass
    def load_model(self):
        return load_model()
    def load_inputs(self):
        return torch.randn(32, 32)
"""
FIRST_LAYER = module("x: self.head(Round.apply(x))", LAYERS, top=ROUNDS)


@pytest.fixture(scope="module", params=["dynamo", "torch-xla", pytest.param("tt", marks=pytest.mark.full)])
def results(shared, request):
    options = {"front_end": request.param, "root_only": True}
    for name, source in (FOUND | HEALTHY).items():
        shared.add(name, source, **options)
    for name, (tensor, _) in UNMOVED.items():
        shared.add(name, model(f"x: {GOOD}", BUFFER.format(tensor)), **options)
    for name in WEIGHTLESS:
        shared.add(f"no_{name}", FOUND[name], no_weights=True, **options)
    loader = (
        (FIRST_LAYER + LOADER).replace(" load_model()\n", " make()\n").replace(" load_model():", " make():")
    )
    trained = {
        "loss_detached": keeps("self.loss = loss.detach()"),
        "own_inputs": FIRST_LAYER,
        "loader": loader,
    }
    for name, source in (KEPT | trained).items():
        shared.add(name, source, backward=True, **options)
    if request.param == "tt":
        shared.env["PYTHONPATH"] = os.pathsep.join(
            [str(STAND_INS / "tenstorrent"), shared.env.get("PYTHONPATH", "")]
        )
    return shared.build()["models"]


def found(result):
    return [(one["kind"], one["torch_op"]) for one in result["findings"]]


@pytest.mark.parametrize("name", [*FOUND, *(f"no_{name}" for name in WEIGHTLESS)])
def test_a_tensor_keeps_its_class_its_attributes_and_requires_grad(results, name):
    assert found(results[name]) == [("unsupported", "aten::cummax")]
    assert results[name]["untested"] == []


@pytest.mark.parametrize("name", HEALTHY)
def test_a_subclass_does_not_fail_a_model(results, name):
    assert (results[name]["passed"], results[name]["untested"]) == (True, [])


@pytest.mark.parametrize("name", UNMOVED)
def test_a_tensor_that_does_not_move_fails_the_model(results, name):
    (finding,) = results[name]["findings"]
    assert finding["kind"] == "trace_error" and UNMOVED[name][1] in finding["message"]


@pytest.mark.parametrize("name", KEPT)
def test_backward_covers_a_kept_loss(results, name):
    assert [(one["kind"], one["backward"]) for one in results[name]["findings"]] == [("unsupported", True)]


def test_a_detached_value_is_no_loss(results):
    assert results["loss_detached"]["passed"]


def test_only_a_loaders_inputs_get_no_gradient(results):
    assert (results["loader"]["passed"], results["own_inputs"]["passed"]) == (True, False)


def test_an_edit_to_a_tensors_class_is_seen_and_new_values_are_no_edit(project):
    def build(source, code):
        project.write("model.py", source)
        return project.build("model.py", code=code)

    good = model(LINEAR, BUFFER.format("Packed(values(), steep=False)"))
    assert work(build(good, 0))[1] == 1
    assert work(build(good.replace("Packed(values(),", "Packed(values() + 1,"), 0))[1:] == (0, 0)
    # The pass on the CPU runs no `to`, and no code names it.
    own_to = "    def to(self, *place):\n        return Packed(self.raw.to(*place))\n    def unpacked"
    assert found(build(good.replace("    def unpacked", own_to), 1)) == [("unsupported", "aten::cummax")]
