import pytest
import torch
from torch.utils._pytree import tree_map_only

from onediff_comfy.engines.cuda import fused
from onediff_comfy.engines.cuda.kernels import KERNELS
from onediff_comfy.engines.cuda.passes import fuse
from onediff_comfy.graph.edit import calls
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from support.blocks import distance
from support.launches import make_kernels_runnable


def operands(width, keys, device="cpu"):
    """Two images of three windows, with two heads."""
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 2, 16, width), (6, 2, keys, width), (6, 2, keys, width), (1, 2, 16, keys), (1, 3, 1, 16, keys)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def written_out(q, k, v, bias, mask, masked, axis):
    scores = q * 0.25 @ k.transpose(-2, -1) + bias
    if masked:
        scores = (scores.view(2, 3, 2, 16, 16) + mask).view(-1, 2, 16, 16)
    return scores.softmax(axis) @ v


@pytest.mark.parametrize("masked, axis, count", [(False, -1, 1), (True, -1, 1), (True, 2, 0)])
def test_attention_that_is_written_out_is_fused(masked, axis, count):
    inputs = operands(8, 16)
    graph, activations, weights = trace(lambda *tensors: written_out(*tensors, masked, axis), *inputs)
    fuse(graph, lambda shape: False)
    assert len(calls(graph, "window_attention")) == count == 1 - len(calls(graph, "softmax"))
    assert distance(Interpreter(graph)([*activations, *weights])[0], written_out(*inputs, masked, axis)) < 1e-6


@pytest.mark.parametrize("width, keys, masked", [(30, 16, True), (16, 40, False), (7, 72, True)])
def test_the_kernel_keeps_the_precision_of_fp32(width, keys, masked, monkeypatch):
    make_kernels_runnable(monkeypatch)
    q, k, v, bias, mask = operands(width, keys, "cuda" if torch.cuda.is_available() else "cpu")
    args = q.transpose(1, 2).contiguous().transpose(1, 2), k, v.mT.contiguous().mT, 0.3, bias, mask if masked else None
    wanted = fused.window_attention(*tree_map_only(torch.Tensor, torch.Tensor.double, args))
    assert distance(KERNELS[fused.window_attention](*args).double(), wanted) < 5e-6
