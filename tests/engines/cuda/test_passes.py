from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onediff_comfy.engines.cuda.passes import fuse
from onediff_comfy.graph.effects import name_of
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from support.blocks import CLOSE, Residual, Transformer, distance, draw, ready


def fused_calls(function, *inputs):
    """Counts the calls that remain after fusing, having checked that they still compute the same."""
    graph, activations, weights = trace(function, *inputs)
    fuse(graph)
    graph.lint()
    expected = function(*inputs)
    for found, wanted in zip(
        Interpreter(graph)([*activations, *weights]), expected if type(expected) is tuple else [expected], strict=True
    ):
        assert distance(found, wanted) < CLOSE
    return Counter(name_of(node.target) for node in graph.nodes if node.op == "call_function")


def test_a_residual_block_leaves_no_pass_over_the_image_unfused():
    block = ready(Residual())
    assert fused_calls(block, *block.inputs()) == {
        "norm_groups": 2, "channels_last": 2, "convolve": 2, "pointwise": 1, "add_bias": 1, "interpolate": 1,
        "linear": 1, "__getitem__": 1,
    }  # fmt: skip


def test_a_transformer_layer():
    block = ready(Transformer())
    calls = fused_calls(block, *block.inputs())
    assert calls["norm_rows"] == 3 and calls["add"] == 1 and calls["linear"] == 2
    assert calls["stacked_linear"] == calls["grouped_linear"] == calls["linear_geglu"] == 1
    assert calls["attention"] == 2


@pytest.mark.parametrize(
    "gated",
    [
        lambda a, b: a * F.gelu(b, approximate="tanh"),
        lambda a, b: b * F.gelu(a),
        lambda a, b: a * F.gelu(b) + b,
    ],
    ids=["tanh", "halves swapped", "gate used again"],
)
def test_only_the_exact_geglu_is_fused(gated):
    assert "geglu" not in fused_calls(lambda x: gated(*x.chunk(2, dim=-1)), draw(3, 32))
    assert "geglu" in fused_calls(lambda x: (lambda a, b: a * F.gelu(b))(*x.chunk(2, dim=-1)), draw(3, 32))


class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), body

    def forward(self, x):
        return self.body(self.conv(x), self.norm, x)


@pytest.mark.parametrize(
    "body",
    [
        lambda h, norm, x: (h, norm(h)),
        lambda h, norm, x: (lambda n: F.silu(n) + n)(norm(h)),
        lambda h, norm, x: torch.add(h, x, alpha=2),
        lambda h, norm, x: h + h,
        lambda h, norm, x: h + x[:1],
        lambda h, norm, x: h + x.double(),
        lambda h, norm, x: norm(h + x[:, :, :1]),
        lambda h, norm, x: F.interpolate(h, scale_factor=2.1),
        lambda h, norm, x: F.interpolate(h, scale_factor=2.0, mode="bilinear"),
    ],
)
def test_near_misses_keep_their_meaning(body):
    assert fused_calls(ready(Around(body)), draw(2, 16, 4, 4))["convolve"] == 1


class Upsampling(nn.Module):
    def __init__(self, resize, convolution):
        super().__init__()
        self.resize, self.conv = resize, nn.Conv2d(16, 16, **{"kernel_size": 3, "padding": 1} | convolution)

    def forward(self, x):
        return self.conv(F.interpolate(x, **self.resize))


@pytest.mark.parametrize(
    ("resize", "convolution", "is_folded"),
    [
        ({"scale_factor": 2.0}, {}, True),
        ({"size": [7, 8]}, {}, True),
        ({"scale_factor": 2.1}, {}, False),
        ({"scale_factor": 2.0, "mode": "bilinear"}, {}, False),
        ({"scale_factor": 2.0}, {"padding_mode": "circular"}, False),
        ({"scale_factor": 2.0}, {"padding": 0}, False),
        ({"scale_factor": 2.0}, {"kernel_size": 5}, False),
        ({"scale_factor": 2.0}, {"groups": 2}, False),
        ({"scale_factor": 2.0}, {"bias": False}, False),
    ],
)
def test_only_plain_upsampling_is_folded_into_its_convolution(resize, convolution, is_folded):
    calls = fused_calls(ready(Upsampling(resize, convolution)), draw(2, 16, 4, 4))
    assert calls["upsample_convolve"] == is_folded != calls["interpolate"]


def test_masked_and_causal_attention_stay_with_torch():
    q = draw(1, 2, 5, 16)
    assert "attention" not in fused_calls(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), q)
    assert "attention" not in fused_calls(lambda q, m: F.scaled_dot_product_attention(q, q, q, m), q, draw(5, 5))
