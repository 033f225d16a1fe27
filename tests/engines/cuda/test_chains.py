"""Chains of fp32 convolutions: the pass that finds them, and the kernel on fp16 operands."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from onediff_comfy.engines.cuda import choice, fused, tunables
from onediff_comfy.engines.cuda.kernels import KERNELS
from onediff_comfy.engines.cuda.passes import fuse
from onediff_comfy.graph.edit import calls
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from support.blocks import distance
from support.kernel_cases import chain_cases
from support.launches import make_kernels_runnable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TF32_ERROR = 1e-3


@pytest.fixture
def kernel(monkeypatch):
    make_kernels_runnable(monkeypatch)
    return KERNELS[fused.convolve_chain]


def exact(x, layers):
    return fused.convolve_chain(*tree_map_only(torch.Tensor, torch.Tensor.double, (x, layers)))


@pytest.mark.parametrize(
    "name, in_half",
    [*((name, True) for name in chain_cases("cpu")), ("single pixels", False), ("uneven channels", False)],
)
def test_the_kernel_has_the_error_of_tf32(kernel, name, in_half):
    x, layers = chain_cases(DEVICE)[name]
    for found, wanted in zip(kernel(x, layers, in_half=in_half), exact(x, layers), strict=True):
        assert found.dtype == torch.float32 and 0 < distance(found.double(), wanted) < TF32_ERROR


@pytest.mark.parametrize("inputs, weights", [(1e12, 1e6), (1e-15, 1e-4)], ids=["huge", "tiny"])
def test_values_outside_the_range_of_fp16_keep_their_precision(kernel, inputs, weights):
    x, (first, second, _) = chain_cases(DEVICE)["dense block"]
    x = x[:1, :, :2] * inputs * torch.logspace(0, -3, 32, device=DEVICE)[:, None, None]
    layers = [first._replace(weight=first.weight * weights, bias=None), second._replace(bias=None, is_output=True)]
    assert distance(kernel(x, layers)[0].double(), exact(x, layers)[0]) < TF32_ERROR


def test_the_largest_possible_sums_do_not_overflow(kernel):
    x = torch.full((1, 32, 3, 3), 1.999, device=DEVICE)
    layer = fused.ConvLayer(False, torch.full((32, 32, 3, 3), 1.999, device=DEVICE), None)
    layers = [layer, layer._replace(is_output=True)]
    assert distance(kernel(x, layers)[0].double(), exact(x, layers)[0]) < 2 * TF32_ERROR


def test_an_infinite_pixel_affects_only_its_receptive_field(kernel):
    x, (first, second, _) = chain_cases(DEVICE)["dense block"]
    x, layers = x[:1, :, :2], [first, second._replace(is_output=True)]
    x[0, 3, 0, 0] = torch.inf
    (found,), (wanted,) = kernel(x, layers), exact(x, layers)
    assert not found[..., :3].isfinite().any()
    assert distance(found[..., 3:].double(), wanted[..., 3:]) < TF32_ERROR


def test_without_tf32_the_convolutions_stay_in_fp32(kernel, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, layers = chain_cases(DEVICE)["dense block"]
    with pytest.raises(fused.Unfit):
        kernel(x, layers)
    choices = choice.Choices(x.device, "ours")
    assert choices.winner(tunables.CLASSES[fused.convolve_chain](x, layers)) == choice.TORCH
    assert distance(choices.call(fused.convolve_chain, x, layers)[0].double(), exact(x, layers)[0]) < 1e-5


def conv(x, weight):
    return F.conv2d(x, weight[:, : x.shape[1]], weight[:, 0, 0, 0], padding=1)


def dense_block(x, w):
    first = F.leaky_relu(conv(x, w), 0.2)
    second = F.leaky_relu(conv(torch.cat([x, first], 1), w), 0.2)
    return conv(torch.cat([x, first, second], 1), w) * 0.2 + x


def read_in_between(x, w):
    first = conv(x, w).relu()
    gate = first.sigmoid()
    return conv(first, w) * gate


GRAPHS = {
    "dense blocks": (lambda x, w: dense_block(dense_block(x, w), w) * 0.2 + x, [6], 0),
    "upsampling": (lambda x, w: conv(F.interpolate(F.silu(conv(x, w)), scale_factor=2), w), [2], 0),
    "a result that is read later": (lambda x, w: conv(y := F.mish(conv(x, w)), w) * y, [2], 0),
    "a result that is read in between": (read_in_between, [1, 1], 0),
    "parts in another order": (lambda x, w: conv(torch.cat([conv(x, w), x], 1), w), [1, 1], 1),
    "a residual from outside": (lambda x, w: conv(conv(x, w) + x.sin(), w), [1, 1], 0),
    "the same residual twice": (lambda x, w: conv(conv(x, w) + x + x, w), [1, 1], 0),
    "an approximate GELU": (lambda x, w: conv(F.gelu(conv(x, w), approximate="tanh"), w), [1, 1], 0),
    "a stride": (lambda x, w: F.conv2d(conv(x, w), w[:, :32], None, 2, 1), [1], 0),
    "two branches": (lambda x, w: conv(y := conv(x, w), w) * conv(y, 2 * w), [2, 1], 0),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_pass_keeps_the_result(name):
    function, lengths, concatenations = GRAPHS[name]
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 32, 5, 4, generator=generator), torch.randn(32, 96, 3, 3, generator=generator) / 20
    graph, activations, weights = trace(function, *inputs)
    fuse(graph, lambda shape: True)
    graph.lint()
    assert [len(node.args[1]) for node in calls(graph, "convolve_chain")] == lengths
    assert len(calls(graph, "cat", "join_channels")) == concatenations
    assert distance(Interpreter(graph)([*activations, *weights])[0], function(*inputs)) < 1e-5
