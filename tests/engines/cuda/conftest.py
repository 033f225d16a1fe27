import pytest
import torch

from onediff_comfy.engines.cuda.engine import CudaEngine
from support.blocks import DEVICE
from support.engines import CudaEngineOnCpu


@pytest.fixture
def engine():
    torch.manual_seed(0)
    engine = CudaEngine() if torch.cuda.is_available() else CudaEngineOnCpu()
    engine.require(torch.empty(0, device=DEVICE).device)
    return engine


@pytest.fixture
def set_matmul():
    """Returns a setter for cuBLAS's flags, and restores them afterwards, which `monkeypatch` cannot do."""
    matmul, before = torch.backends.cuda.matmul, {}

    def set_switch(name, value):
        before.setdefault(name, getattr(matmul, name))
        setattr(matmul, name, value)

    yield set_switch
    for name, value in before.items():
        setattr(matmul, name, value)
