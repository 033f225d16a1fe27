import math

import pytest
import torch

from onediff_comfy.deploy import block as module
from onediff_comfy.engines.cuda.engine import CudaEngine
from support.engines import CudaEngineOnCpu


@pytest.fixture
def engine():
    torch.manual_seed(0)
    module.known.clear()
    engine = CudaEngine() if torch.cuda.is_available() else CudaEngineOnCpu()
    engine.limit_memory(0)
    engine.limit_memory(math.inf)
    yield engine
    engine.limit_memory(math.inf)
