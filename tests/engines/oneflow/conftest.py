import pytest

from onediff_comfy.engines.derived import DerivedWeights
from onediff_comfy.engines.oneflow import cache, runtime
from onediff_comfy.engines.oneflow.engine import OneFlowEngine
from onediff_comfy.graph.trace import trace
from onediff_comfy.register_comfy import ops


@pytest.fixture
def engine():
    return OneFlowEngine()


@pytest.fixture
def run(engine):
    """Traces a module or function, compiles it and calls it once."""

    def run(function, *tensors):
        graph, activations, weights = trace(function, *tensors)
        return engine.compile(graph).bind(DerivedWeights())(activations, weights)

    return run


@pytest.fixture
def empty_cache():
    """Clears the graph cache, so that build counts do not depend on earlier tests."""
    assert cache.graphs.clear(runtime.load())
    cache.graphs._recent.clear()
    return cache.graphs


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(ops, "_converters", dict(ops._converters))
