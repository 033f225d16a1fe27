import logging
from collections import Counter

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.engines.cuda import engine as cuda_engine
from onediff_comfy.engines.cuda.kernels import KERNELS
from onediff_comfy.graph.effects import name_of
from onediff_comfy.host import pace
from support import adapters, fake_dynamic_vram
from support.engines import ENGINES, make_cuda_runnable
from support.launches import make_kernels_runnable
from support.rig import Rig, has_dynamic_vram


@pytest.fixture(scope="session")
def stocked_comfyui(comfyui):
    adapters.write_all(comfyui)
    return comfyui


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        engines = ENGINES if metafunc.definition.get_closest_marker("every_engine") else ["cuda"]
        metafunc.parametrize("rig", engines, indirect=True)


@pytest.fixture
def rig(request, stocked_comfyui, monkeypatch):
    make_cuda_runnable(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for limit in ("_LAYER_FLOPS", "_PATCHED_BLOCK_FLOPS"):  # No tiny model would keep a real GPU busy.
        monkeypatch.setattr(pace, limit, 0)
    return Rig(stocked_comfyui, request.param)


@pytest.fixture
def dynamic(rig, monkeypatch):
    """Provides dynamic VRAM, or a fake of it, with no model loaded."""
    from comfy.model_patcher import ModelPatcher

    if not has_dynamic_vram():
        if torch.cuda.is_available() or hasattr(ModelPatcher, "is_dynamic"):
            pytest.skip("the fake is for a CPU, and a ComfyUI that has no dynamic VRAM of its own")
        fake_dynamic_vram.install(monkeypatch)
    rig.comfyui.free_memory()
    yield
    rig.comfyui.free_memory()


@pytest.fixture
def own_schedule(rig):
    """Unloads all models around the test: under dynamic VRAM, ComfyUI 0.33 keeps a loaded model's last sigmas."""
    rig.comfyui.free_memory()
    yield
    rig.comfyui.free_memory()


@pytest.fixture
def engine_in_use(rig):
    return backends.ENGINES[rig.engine]


@pytest.fixture
def logged(caplog):
    """Returns a function that lists the pack's log lines at or above a level."""
    caplog.set_level(logging.INFO, "onediff_comfy")
    return lambda level=logging.INFO: [
        record.getMessage() for record in caplog.records if record.name == "onediff_comfy" and record.levelno >= level
    ]


@pytest.fixture
def compiled(monkeypatch):
    """Counts the calls in the graphs that the engine has fused."""
    counts, fuse = Counter(), cuda_engine.fuse

    def counting(graph, wins):
        fuse(graph, wins)
        counts.update(name_of(node.target) for node in graph.nodes if node.op == "call_function")

    monkeypatch.setattr(cuda_engine, "fuse", counting)
    return counts


@pytest.fixture
def with_kernels(engine_in_use, monkeypatch):
    """Enables the engine's kernels. On a CPU they run in Triton's interpreter."""
    make_kernels_runnable(monkeypatch)
    monkeypatch.setattr(engine_in_use, "kernels", lambda: KERNELS)
