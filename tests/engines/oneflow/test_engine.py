"""Tests the OneFlow engine against the `Engine` contract, and its sharing of graphs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from onediff_comfy.engines.derived import DerivedWeights
from onediff_comfy.graph.trace import trace

pytestmark = pytest.mark.oneflow


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, context):
        return x + self.net(x) * context


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.proj_in, self.proj_out = nn.Linear(4, 8), nn.Linear(8, 4)
        self.blocks = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x, context):
        h = self.proj_in(x)
        for block in self.blocks:
            h = block(h, context)
        return self.proj_out(h) + x


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        torch.manual_seed(0)
        yield


def runner_for(engine, function, *tensors):
    graph, _, weights = trace(function, *tensors)
    return engine.compile(graph).bind(DerivedWeights()), weights


def test_repeated_layers_share_one_graph_within_and_across_modules(engine, run, empty_cache):
    x, context = torch.randn(2, 3, 4), torch.randn(8)
    for depth in (4, 2):
        stack = Stack(depth)
        assert_close(run(stack, x, context), [stack(x, context)])
        assert engine.counters.graphs_built == 3
    assert engine.counters.graph_calls == 6 + 4


def test_a_new_shape_or_constant_builds_a_new_graph(engine, run, empty_cache):
    for size, factor in [(3, 2), (4, 2), (4, 3), (4, 3.0)]:
        x = torch.arange(size)
        assert_close(run(lambda x, factor=factor: x * factor, x), [x * factor])
    assert engine.counters.graphs_built == 4


def test_each_call_reads_the_current_weights(engine):
    linear, x = nn.Linear(4, 4), torch.randn(2, 4)
    runner, weights = runner_for(engine, linear, x)
    before, built = runner([x], weights), engine.counters.graphs_built
    linear.weight.mul_(2)
    assert_close(runner([x], weights), [linear(x)])
    assert_close(runner([x], [weights[0] / 2, weights[1]]), before)
    assert engine.counters.graphs_built == built


def test_outputs_do_not_alias_and_inputs_are_not_mutated(engine):
    runner, _ = runner_for(engine, lambda x: (x.clone(), x.t().clone().add_(1)), torch.zeros(2, 3))
    inputs = [torch.full((2, 3), float(value)) for value in range(5)]
    results = [runner([x], []) for x in inputs]
    for value, (x, (copy, shifted)) in enumerate(zip(inputs, results, strict=True)):
        copy.add_(10)
        assert [tensor.unique().tolist() for tensor in (x, copy, shifted)] == [[value], [value + 10], [value + 1]]
        assert shifted.is_contiguous()


def test_a_runner_keeps_no_input_alive(engine):
    x = torch.randn(64)
    runner, _ = runner_for(engine, torch.sin, x)
    runner([x], [])
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[1:],
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x[:, :1, :1].contiguous().transpose(1, 2),
        lambda x: x[:1].transpose(0, 1),
    ],
)
def test_inputs_may_have_any_strides(run, arrange):
    x, w = arrange(torch.randn(3, 4, 5, 6)), torch.randn(6, 2)
    assert_close(run(lambda x, w: (x @ w, x.flatten(1) + 1), x, w), [x @ w, x.flatten(1) + 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool])
def test_a_tensor_stored_in_another_type_is_cast_exactly(run, dtype):
    stored = (torch.randn(64) * 9).relu().to(dtype)
    assert_close(run(lambda stored: stored.to(torch.float32), stored), [stored.float()], atol=0, rtol=0)


def test_threads_may_build_and_call_at_once(engine):
    def work(graph, factor):
        runner = engine.compile(graph).bind(DerivedWeights())
        return [runner([torch.full((3,), float(step))], [])[0][0].item() / factor for step in range(20)]

    factors = [11.0, 12.0, 13.0, 11.0]
    graphs = [trace(lambda x, factor=factor: x * factor, torch.zeros(3))[0] for factor in factors]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, graphs, factors)) == [list(range(20))] * 4
