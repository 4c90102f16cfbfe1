"""The formulas that no program of the other tests reaches, or reaches in one form only, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.sim.ttnn_text import one_call
from ttchop.ir.translate.graph import read_graph
from ttchop.targets.sim.worker import exact

IMAGE = torch.randn(2, 3, 6, 5, generator=torch.Generator().manual_seed(0))
POOL = (
    "batch_size = 2, input_height = 6, input_width = 5, channels = 3, kernel_size = [3, 2], stride = [2, 2],"
    " padding = [1, 1], dilation = [1, 1], ceil_mode = true"
)


def evaluated(op, operands, like, attributes=""):
    """The results of a call whose result has the type of `like`."""

    def type_of(tensor):
        return "x".join([*map(str, tensor.shape), "f32" if tensor.is_floating_point() else "si32"])

    [call] = read_graph(one_call(op, list(map(type_of, operands)), type_of(like), attributes)).calls
    return exact.evaluate(call, [one.numpy() for one in operands])[0]


@pytest.mark.parametrize(
    ("op", "attributes", "wanted"),
    [
        ("upsample", 'mode = "nearest"', functional.interpolate(IMAGE, (12, 15))),
        ("upsample", 'mode = "bilinear"', functional.interpolate(IMAGE, (12, 15), mode="bilinear")),
        ("max_pool2d", POOL, functional.max_pool2d(IMAGE, (3, 2), 2, 1, ceil_mode=True)),
        *(
            (
                "avg_pool2d",
                f"{POOL}, count_include_pad = {word}",
                functional.avg_pool2d(IMAGE, (3, 2), 2, 1, True, counts),
            )
            for word, counts in (("true", True), ("false", False))
        ),
    ],
)
def test_an_op_on_an_image(op, attributes, wanted):
    image, wanted = IMAGE.movedim(1, -1), wanted.movedim(1, -1)
    np.testing.assert_allclose(evaluated(op, [image], wanted, attributes), wanted, atol=1e-5)


def test_an_embeddings_gradient():
    rows, gradient = torch.tensor([[1, 3, 1], [0, 1, 3]]), IMAGE[:, :, 0]
    wanted = torch.ops.aten.embedding_dense_backward(gradient, rows, 4, -1, False)
    np.testing.assert_allclose(evaluated("embedding_bw", [rows, wanted, gradient], wanted), wanted, atol=1e-5)


def test_gelus_gradient():
    wanted = torch.ops.aten.gelu_backward(*IMAGE)
    np.testing.assert_allclose(evaluated("gelu_bw", list(IMAGE), wanted), wanted, atol=1e-5)


def test_a_bitcast_in_both_directions():
    bits = IMAGE.view(torch.int32)
    np.testing.assert_array_equal(evaluated("bitcast_convert", [IMAGE], bits), bits)
    np.testing.assert_array_equal(evaluated("bitcast_convert", [bits], IMAGE), IMAGE)
