"""Which subgraphs are worth a capture."""

from contextlib import nullcontext

import pytest
import torch

from onediff_comfy.engines.cuda.plan import subgraph_plan
from onediff_comfy.graph.trace import trace

BLOCKS = {
    "Flux's single block": (10, 1.1e12, True),
    "Z-Image": (14, 1.5e12, True),
    "Qwen-Image": (28, 1e12, True),
    "Krea 2": (22, 3.5e12, False),
    "LTX-2": (91, 7.5e12, False),
    "too few launches": (2, 1e6, False),
}


@pytest.mark.parametrize(("launches", "flops", "pays"), BLOCKS.values(), ids=BLOCKS)
def test_a_block_is_captured_unless_its_flops_hide_all_cpu_overhead(launches, flops, pays):
    def block(x):
        for _ in range(launches):
            x = x.sin()
        return x

    graph, *_ = trace(block, torch.ones(4))
    assert subgraph_plan(graph, flops, lambda *_: nullcontext()).pays == pays
