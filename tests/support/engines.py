"""The engines that this machine can test."""

import pytest
import torch

from onediff_comfy.engines.cuda import choice
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.engines.cuda.tunables import CHAIN


def timings(device, shape, under_fast):
    """Replaces the autotuner, which a CPU cannot run and tests that share a GPU would spoil.

    Our attention, projections and chains win. The two-level kernels and lone fp32 convolutions lose.
    """
    if shape.tunable.operation.__name__.startswith("two_level") or "convolution" in shape.sizes:
        return {"torch": 1.0}
    return {"torch": 1.0, next(iter(shape.tunable.candidates)): 0.5}


class CudaEngineOnCpu(CudaEngine):
    """The real passes, weight copies and memory budget, with each kernel's plain torch form and no capture.

    A full graph is launched before it is checked, as a captured one is.
    """

    def why_unavailable(self, device, dtype):
        return None

    def require(self, device):
        self._choices = choice.Choices(device, choice.setting())

    def _prefers_ours(self, shape):
        """Outside pytest, as in the coverage run, fp32 convolutions are taken as on a card where our kernel wins."""
        return (shape.tunable is CHAIN and choice._timings is not timings) or super()._prefers_ours(shape)

    def kernels(self):
        return {}

    def is_captured(self, runner):
        return True

    def has_fp8(self):
        return True


ENGINES = ["cuda"] if torch.cuda.is_available() else ["cuda", pytest.param("oneflow", marks=pytest.mark.oneflow)]


def make_cuda_runnable(monkeypatch):
    from onediff_comfy.deploy import backends

    if not torch.cuda.is_available():
        monkeypatch.setitem(backends.ENGINES, "cuda", CudaEngineOnCpu())
