"""The backend's passes and AOTAutograd, with the finished graphs run on the CPU."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.dynamo import calls
from ttchop.frontends.dynamo.worker.backend import backend

EDGE = torch.ops.ttchop.composite_edge.default


class Mode(torch.overrides.TorchFunctionMode):
    """An export is always under a mode, where dynamo records an operator as a method."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.fixture
def nodes():
    """The nodes of the graphs that have run."""
    return []


@pytest.fixture
def compiled(nodes):
    def run(module, *arguments):
        nodes.extend(module.graph.nodes)
        return module(*arguments)

    def call(function, *arguments, training=False):
        with Mode(), torch.set_grad_enabled(training):
            return torch.compile(function, backend=backend(run, training), fullgraph=True)(*arguments)

    # These only put back the settings that the backend changes.
    with (
        torch._dynamo.config.patch(inline_inbuilt_nn_modules=True),
        torch._functorch.config.patch(recompute_views=False),
    ):
        yield call
    torch._dynamo.reset()


def composites(nodes):
    return {node.args[1].removeprefix("tenstorrent.") for node in nodes if node.target is EDGE}


def ops(nodes):
    return Counter(node.target.__name__.partition(".")[0] for node in nodes if node.op == "call_function")


SQUARES = "h.pow(2).mean(-1, keepdim=True) + 1e-6"
RSQRT, POWER = f"h * torch.rsqrt({SQUARES})", f"h * torch.pow({SQUARES}, -0.5)"
TO, FLOAT = "x.to(torch.float32)", "x.float()"
# The cast, the result, and whether Tenstorrent's backend fuses that.
RMS_NORMS = [
    (TO, f"w * ({RSQRT}).to(x.dtype)", True),
    (TO, f"(w * ({RSQRT})).to(x.dtype)", True),
    (FLOAT, f"({RSQRT} * (1.0 + w.float())).type_as(x)", True),
    (FLOAT, f"({RSQRT} * (1.0 + w.float())).to(x.dtype)", True),
    (FLOAT, f"({POWER} * w.float()).type_as(x)", True),
    (FLOAT, f"({POWER}).type_as(x)", True),
    (FLOAT, f"w * ({RSQRT}).to(x.dtype)", False),
    (FLOAT, f"(w * ({RSQRT})).to(x.dtype)", False),
    (FLOAT, f"({RSQRT} * w.float()).type_as(x)", False),
    (FLOAT, f"({RSQRT} * (1 + w.float())).type_as(x)", False),
    (TO, f"({RSQRT} * (1.0 + w.float())).type_as(x)", False),
    (TO, f"w * ({POWER}).to(x.dtype)", False),
    (TO, f"({RSQRT}).to(x.dtype) * w", False),
    (TO, f"w * ({RSQRT.replace('(-1', '(dim=-1')}).to(x.dtype)", False),
    (TO, f"w * ({RSQRT}).to(x.dtype) + h", False),
]


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(("cast", "result", "fused"), RMS_NORMS)
def test_an_rms_norm_is_fused_only_in_the_spellings_that_a_card_knows(compiled, nodes, cast, result, fused):
    names = {"torch": torch}
    exec(f"def norm(x, w):\n    h = {cast}\n    return {result}", names)
    x, weight = (calls.Dice(seed).floats(*shape).bfloat16() for seed, shape in enumerate([(2, 8), (8,)]))
    torch.testing.assert_close(compiled(names["norm"], x, weight), names["norm"](x, weight))
    assert composites(nodes) == ({"rms_norm"} if fused else set())


def test_a_norm_of_a_norm_is_fused_twice(compiled, nodes):
    def norm(x, w):
        h = x.to(torch.float32)
        return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    x, weight = calls.Dice(0).floats(2, 8), calls.Dice(1).floats(8)
    found = compiled(lambda x, w: norm(norm(x, w), w), x, weight)
    torch.testing.assert_close(found, norm(norm(x, weight), weight))
    assert ops(nodes)["composite_edge"] == 6


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(nn.LayerNorm(8), nn.GroupNorm(1, 2), nn.RMSNorm(8))
        self.pool = nn.AdaptiveAvgPool2d(1)

    def forward(self, x):
        x = functional.gelu(self.norms(x))
        return self.pool(x @ x.transpose(-1, -2)), x.topk(2).values, functional.interpolate(x, scale_factor=2)


def test_layers_become_composites_and_a_matmul_keeps_its_batch_axes(compiled, nodes):
    model, x = Layers(), calls.Dice(0).floats(3, 2, 4, 8)
    torch.testing.assert_close(compiled(model, x), model(x))
    assert composites(nodes) == {"layer_norm", "group_norm", "rms_norm", "gelu", "topk_values"}
    assert ops(nodes)["einsum"] and not ops(nodes).keys() & {"upsample_nearest2d", "_adaptive_avg_pool2d"}


def test_gradients_pass_through_the_composites(compiled, nodes):
    model, x = Layers(), calls.Dice(0).floats(3, 2, 4, 8).requires_grad_()
    found, expected = (
        torch.autograd.grad(sum(one.sin().sum() for one in results), [x, *model.parameters()])
        for results in (compiled(model, x, training=True), model(x))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert ops(nodes)["gelu_backward"] + ops(nodes)["erf"] > 0
