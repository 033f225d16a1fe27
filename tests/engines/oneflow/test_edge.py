"""Tests that mixing torch and OneFlow tensors raises an error that names the operation and the patch."""

import pytest
import torch

from onediff_comfy.engines.derived import DerivedWeights
from onediff_comfy.engines.oneflow import runtime
from onediff_comfy.engines.oneflow.edge import to_flow
from onediff_comfy.engines.oneflow.mixing import WrongFramework
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace
from onediff_comfy.register_comfy import register_op

pytestmark = pytest.mark.oneflow

ONES = torch.ones(3)


def patched_graph(function):
    graph, _, _ = trace(function, torch.ones(3))
    for node in graph.find_nodes(op="placeholder")[0].users:
        node.meta["patch"] = "SAG"
    return graph


def test_an_operation_without_a_converter_is_named(engine):
    with pytest.raises(Fallback, match=r"digamma \(in the patch SAG\) has no OneFlow converter"):
        engine.compile(patched_graph(torch.digamma))
    assert engine.counters.graphs_built == 0


@pytest.mark.parametrize(
    ("converter", "error", "message"),
    [
        (lambda flow, x: torch.from_numpy(x.numpy()), WrongFramework, "returned a torch.Tensor"),
        (lambda flow, x: torch.digamma(x), Fallback, "TypeError"),
        (lambda flow, x: x + torch.ones(3), WrongFramework, "made a torch tensor"),
        (lambda flow, x: x + ONES, WrongFramework, "is handed a torch tensor"),
        (lambda flow, x: x[:2], Fallback, r"gave \(\(2,\).* where torch gives \(\(3,\)"),
    ],
)
def test_a_faulty_converter_is_named(engine, own_registry, converter, error, message):
    register_op(torch.digamma)(converter)
    with pytest.raises(error, match=rf"digamma \(in the patch SAG\).*{message}"):
        engine.compile(patched_graph(torch.digamma))


def test_a_torch_tensor_inside_a_graph_is_named(engine):
    graph = patched_graph(lambda x: x.mul(2))
    graph.find_nodes(op="call_function", target=torch.Tensor.mul)[0].update_arg(1, torch.ones(3))
    with pytest.raises(WrongFramework, match=r"mul \(in the patch SAG\) is handed a torch tensor"):
        engine.compile(graph)


def test_a_oneflow_tensor_from_outside_is_named(engine):
    runner = engine.compile(patched_graph(torch.sin)).bind(DerivedWeights())
    with pytest.raises(WrongFramework, match=r"sin \(in the patch SAG\) is handed a oneflow.Tensor"):
        runner([runtime.load().ones(3)], [])


def test_sag_attention_fails_on_oneflow_tensors_until_it_is_converted(comfyui, engine, run):
    from comfy_extras.nodes_sag import attention_basic_with_sim

    q, k, v = torch.randn(3, 2, 6, 8, generator=torch.Generator().manual_seed(0))
    with pytest.raises(TypeError, match="expected Tensor as element 0 in argument 1, but got Tensor"):
        attention_basic_with_sim(*(to_flow(runtime.load(), tensor) for tensor in (q, k, v)), heads=2)

    attention_map, output = run(lambda q, k, v: attention_basic_with_sim(q, k, v, heads=2), q, k, v)
    torch.testing.assert_close((output, attention_map), attention_basic_with_sim(q, k, v, heads=2))
    assert engine.counters.graph_calls == 1
