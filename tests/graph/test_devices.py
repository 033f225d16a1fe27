"""Tensors that a block makes on the CPU. The meta device stands in for a GPU."""

import pytest
import torch

from onediff_comfy.graph.edit import calls
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace


def on_device():
    return torch.empty(2, 3, device="meta")


def test_a_mask_that_is_built_on_the_cpu_is_built_on_the_device_in_the_graph():
    graph = trace(lambda x: x + (torch.arange(3) * torch.ones(3, device="cpu")).to(x.device), on_device())[0]
    assert [node.kwargs["device"].type for node in calls(graph, "arange", "ones")] == ["meta", "meta"]


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, y: (x + 1, torch.ones(3)), "hands out a tensor on cpu"),
        (lambda x, y: x + (y * 2).to(x.device), "leaves meta"),
        (lambda x, y: x + torch.zeros_like(x, device="cpu").to(x.device), "leaves meta"),
    ],
    ids=["returned", "from an input", "from a device tensor"],
)
def test_any_other_cpu_tensor_is_refused(function, reason):
    with pytest.raises(Fallback, match=reason):
        trace(function, on_device(), torch.ones(3))
