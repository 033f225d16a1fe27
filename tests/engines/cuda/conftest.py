import pytest
import torch

from onediff_comfy.engines.cuda.engine import CudaEngine
from support.engines import CudaEngineOnCpu


@pytest.fixture
def engine():
    torch.manual_seed(0)
    return CudaEngine() if torch.cuda.is_available() else CudaEngineOnCpu()
