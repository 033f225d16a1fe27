"""The engines that this machine can test."""

import pytest
import torch

from onediff_comfy.engines.cuda import choice
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.engines.cuda.kernels import launch
from onediff_comfy.engines.cuda.tunables import CHAIN


def timings(device, shape, under_fast):
    """Replaces the autotuner, which a CPU cannot run and tests that share a GPU would spoil.

    Our attention, projections and chains are faster. The two-level kernels and lone fp32 convolutions are slower.
    """
    if shape.tunable.operation.__name__.startswith("two_level") or "convolution" in shape.sizes:
        return {"torch": 1.0}
    return {"torch": 1.0, next(iter(shape.tunable.candidates)): 0.5}


class CudaEngineOnCpu(CudaEngine):
    """The CUDA engine with its real passes, weight copies and budget, but torch references and no captures.

    A full graph is launched before it is checked, as a captured one is.
    """

    def why_unavailable(self, device, dtype):
        return None

    def require(self, device):
        self._choices = choice.Choices(device, choice.setting())

    def _prefers_ours(self, shape):
        """Also prefers our fp32 convolution chains outside pytest, as in the coverage run."""
        is_chain = shape.tunable is CHAIN and launch.allows_tf32()
        return (is_chain and choice._timings is not timings) or super()._prefers_ours(shape)

    def kernels(self):
        return {}

    def is_captured(self, bound):
        return True

    def has_fp8(self):
        return True


ENGINES = ["cuda"] if torch.cuda.is_available() else ["cuda", pytest.param("oneflow", marks=pytest.mark.oneflow)]


def make_cuda_runnable(monkeypatch):
    from onediff_comfy.deploy import backends

    if not torch.cuda.is_available():
        monkeypatch.setitem(backends.ENGINES, "cuda", CudaEngineOnCpu())
