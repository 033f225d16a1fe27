"""`onediff.infer_compiler.compile` with our backends, on a diffusers model and on plain modules."""

import pytest
import torch
from torch import nn

from onediff_comfy.deploy import backends
from support.engines import ENGINES, make_cuda_runnable
from support.pipelines import TOLERANCE, distance, noise, seeded, unet, unet_inputs

compiler = pytest.importorskip("onediff.infer_compiler")


@pytest.fixture(autouse=True)
def _runnable(monkeypatch):
    make_cuda_runnable(monkeypatch)
    with torch.no_grad():
        yield


def network():
    return seeded(nn.Sequential(nn.Conv2d(4, 32, 3), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 4, 1)), 0)


@pytest.mark.parametrize("backend", ["onediff_comfy", "onediff_comfy_cuda"])
def test_a_plain_module_follows_its_inputs_and_its_weights(backend):
    module = network()
    compiled = compiler.compile(module, backend=backend)
    assert isinstance(compiled, compiler.DeployableModule)
    for seed, size in enumerate((9, 9, 12)):
        x = noise(seed, 2, 4, size, size)
        found = compiled(x)
        assert distance(found, module(x)) < TOLERANCE and found.is_contiguous()
        module[0].weight.data.neg_()
    assert compiled.report.replays == 3 and compiled.report.engine in backends.ENGINES


@pytest.mark.parametrize("engine", ENGINES)
def test_a_whole_unet_with_nested_arguments(engine):
    module, results = unet(), []
    compiled = compiler.compile(module, backend=f"onediff_comfy_{engine}")
    for seed in (0, 5):
        args, kwargs = unet_inputs(seed)
        results.append(compiled(*args, **kwargs).sample)
        assert distance(results[-1], module(*args, **kwargs).sample) < TOLERANCE
    assert distance(*results) > TOLERANCE
    assert compiled.report.replays == 2, compiled.report.line()
    assert compiled.config is module.config and compiled.dtype == module.dtype


def test_data_dependent_branch_falls_back_with_a_warning(caplog):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    compiled = compiler.compile(Branching(), backend="onediff_comfy_cuda")
    x = noise(0, 4).abs()
    assert torch.equal(compiled(x), x + 1) and torch.equal(compiled(-x), -x - 1)
    assert caplog.text.count("stock because") == 1 and not compiled.report.replays


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"a torch\.nn\.Module is needed"):
        compiler.compile(torch.relu, backend="onediff_comfy")
    with pytest.raises(ValueError, match="take no options"):
        compiler.compile(network(), backend="onediff_comfy", options={"mode": "fast"})
