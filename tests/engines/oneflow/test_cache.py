"""Tests the memory budget of the OneFlow graph cache."""

import pytest
import torch
from torch.testing import assert_close

from onediff_comfy.engines.derived import DerivedWeights
from onediff_comfy.engines.oneflow import cache
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace

pytestmark = [pytest.mark.oneflow, pytest.mark.usefixtures("empty_cache")]

X = torch.linspace(-1, 1, 8)


@pytest.fixture
def build(engine):
    def build(function):
        runner = engine.compile(trace(function, X)[0]).bind(DerivedWeights())
        return lambda: assert_close(runner([X], []), [function(X)])

    return build


@pytest.fixture
def sin(engine, build):
    """Builds a first graph, and sets a budget that fits two."""
    call = build(torch.sin)
    engine.budget = 2.5 * cache.graphs.nbytes(X.device)
    return call


def test_full_cache_is_cleared_and_evicted_graphs_are_rebuilt(engine, build, sin):
    build(torch.cos)()
    build(torch.exp)()
    assert 0 < cache.graphs.nbytes(X.device) < engine.budget / 2
    sin()
    assert engine.counters.graphs_built == 4


def test_oversized_workflow_keeps_the_graphs_that_fit_until_they_go_unused(engine, build, sin):
    cos, exp = build(torch.cos), build(torch.exp)
    for _ in range(3):
        sin()
        with pytest.raises(Fallback, match=f"memory budget.*{cache.BUDGET_VARIABLE}"):
            cos()
        exp()
    assert engine.counters.graphs_built == 4

    for _ in range(cache.RECENT_REQUESTS - 2):
        with pytest.raises(Fallback):
            cos()
    cos()
    assert engine.counters.graphs_built == 5


def test_a_graph_larger_than_the_budget_is_refused_and_frees_nothing(engine, run, sin):
    with pytest.raises(Fallback, match="memory budget"):
        run(torch.cos, torch.zeros(2**20))
    sin()
    assert engine.counters.graphs_built == 1


def test_the_number_of_graphs_is_bounded(build, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 1)
    sin, cos = build(torch.sin), build(torch.cos)
    cos()
    with pytest.raises(Fallback, match="number more than 1"):
        sin()


@pytest.mark.parametrize(
    ("setting", "message"), [("0.001", "budget of 0.001 GB"), ("lots", "must be a number"), ("nan", "must be a number")]
)
def test_the_environment_sets_the_budget(build, monkeypatch, setting, message):
    monkeypatch.setenv(cache.BUDGET_VARIABLE, setting)
    with pytest.raises(Fallback, match=message):
        build(torch.sin)
