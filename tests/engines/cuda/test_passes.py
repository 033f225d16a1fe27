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


def normed(x):
    return F.layer_norm(x, (32,), eps=1e-6)


@pytest.mark.parametrize(
    ("body", "launches"),
    [
        (lambda x, y, a, b, g: torch.addcmul(b, normed(torch.addcmul(x, a, y)), 1 + a), 1),
        (lambda x, y, a, b, g: F.rms_norm(x + b * F.rms_norm(y, (32,), g), (32,), g) * (1 + a), 1),
        (lambda x, y, a, b, g: (lambda h: (h, normed(h) * (a + 1) + b))(x + y * a), 1),
        (lambda x, y, a, b, g: (lambda h: (h.sin(), normed(h) * a))(x + y * b), 2),
        (lambda x, y, a, b, g: (lambda n: (n * a + b, n * b + a))(normed(x)), 2),
        (lambda x, y, a, b, g: normed(x) * (2 + a), 1),
        (lambda x, y, a, b, g: normed(x) * torch.add(a, 1, alpha=3), 1),
        (lambda x, y, a, b, g: normed(x) * (1 - a) + y, 1),
        (lambda x, y, a, b, g: torch.addcmul(x, a, y, value=2), 0),
        (lambda x, y, a, b, g: x + x * y, 0),
        (lambda x, y, a, b, g: x + a.double() * y, 0),
        (lambda x, y, a, b, g: F.layer_norm(x, (5, 32)) * a, 0),
        (lambda x, y, a, b, g: F.layer_norm(x, (32,), g, g) * a, 0),
    ],
)
def test_modulation_and_its_near_misses(body, launches):
    inputs = draw(2, 5, 32), draw(2, 5, 32) + 1, draw(2, 1, 32), draw(1, 1, 32), draw(32)
    assert fused_calls(body, *inputs)["modulate"] == launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_rms_norm_without_an_epsilon_takes_torchs(dtype):
    x, one = torch.full((1, 2, 8), 3e-4, dtype=dtype), torch.ones(8, dtype=dtype)
    assert fused_calls(lambda x, a, g: F.rms_norm(x, (8,), g) * a, x, one[None, None].clone(), one)["modulate"] == 1


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda x, y: y * F.silu(x), True),
        (lambda x, y: torch.cat((y, F.gelu(x, approximate="tanh")), 2), True),
        (lambda x, y: torch.cat((y, F.silu(x) * y), -1), True),
        (lambda x, y: torch.cat((F.silu(x), y), 2), False),
        (lambda x, y: torch.cat((y, F.silu(x)), 1), False),
        (lambda x, y: torch.cat((y, F.gelu(x)), 2), False),
        (lambda x, y: F.silu(x) * y[:, :1], False),
    ],
)
def test_activations_and_their_near_misses(body, is_fused):
    assert fused_calls(body, draw(2, 5, 32), draw(2, 5, 32) + 1)["activate"] == is_fused


def rotated(x, table, columns=(0, 1)):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    first, second = columns
    return torch.addcmul(table[..., 0] * pairs[..., first], table[..., 1], pairs[..., second]).reshape(*x.shape)


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), norm(y)], 2), r), True),
        (lambda norm, x, y, r: rotated(norm(x).transpose(1, 2), r[:, :, :3].transpose(1, 2)), False),
        (lambda norm, x, y, r: rotated(norm(x.transpose(1, 2)), r[:, :, :3].transpose(1, 2)), True),
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), y], 2), r), False),
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), norm(y)], 1), r[:, :, :3]), False),
        (lambda norm, x, y, r: rotated(norm(x), r[:, :, :3], (1, 0)), False),
        (lambda norm, x, y, r: rotated(norm(x), r[:, :, :1]), False),
    ],
)
def test_rotations_and_their_near_misses(body, is_fused):
    def function(x, y, table, gamma):
        return body(lambda each: F.rms_norm(each, (16,), gamma, 1e-3), x, y, table)

    calls = fused_calls(function, draw(2, 4, 3, 16), draw(2, 4, 3, 16) + 1, draw(2, 1, 6, 8, 2, 2), draw(16))
    assert calls["join_heads"] and not calls["rms_norm"] and calls["addcmul"] != is_fused


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda x, g: F.silu(F.normalize(x, dim=1) * 4.0 * g + 0), True),
        (lambda x, g: F.normalize(x, dim=2) * 4.0 * g, False),
        (lambda x, g: F.normalize(x, p=1.0) * 4.0 * g, False),
        (lambda x, g: F.normalize(x) * 4.0 * g[..., 0], False),
    ],
)
def test_channel_norms_and_their_near_misses(body, is_fused):
    assert fused_calls(body, draw(1, 16, 16, 3, 2), draw(16, 1, 1, 1))["norm_channels"] == is_fused


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda y: F.leaky_relu(y, 0.2), 0),
        (lambda y: F.relu(y, inplace=True), 0),
        (lambda y: F.leaky_relu(F.relu(y)), 1),
        (lambda y: F.leaky_relu(y, 0.2) * y, 1),
    ],
)
def test_a_rectifier_joins_the_bias_that_nothing_else_reads(body, left):
    calls = fused_calls(lambda x, w, b: body(F.conv2d(x, w, b)), draw(1, 8, 5, 6), draw(16, 8, 3, 3), draw(16))
    assert calls["add_bias"] == 1 and calls["relu"] + calls["leaky_relu"] == left


@pytest.mark.parametrize(("wanted", "casts"), [(torch.bfloat16, 0), (torch.float16, 1)])
def test_an_rms_norm_loses_its_casts_only_if_they_cancel(wanted, casts):
    def function(x, gamma):
        return F.rms_norm(x.float(), (16,), gamma, 1e-5).to(wanted)

    inputs = draw(2, 3, 16).bfloat16(), draw(16).float()
    graph, activations, weights = trace(function, *inputs)
    fuse(graph)
    assert sum(name_of(node.target) == "float" for node in graph.nodes if node.op == "call_function") == casts
    assert distance(Interpreter(graph)([*activations, *weights])[0], function(*inputs)) < 8e-3
