"""The engines that this machine can test."""

import os

import pytest
import torch

from onediff_comfy.engines.cuda import choice, race
from onediff_comfy.engines.cuda.engine import CudaEngine

WINNERS = {race.ATTENTION: 1.2, race.GROUPED: 1.3, race.VAE_ATTENTION: 1.5}
"""In place of a race, which a CPU cannot run and tests that share a GPU would spoil."""


class CudaEngineOnCpu(CudaEngine):
    """The real passes, weight copies and memory budget, with each kernel's plain torch form and no capture.

    A full graph is launched before it is checked, as a captured one is.
    """

    def why_unavailable(self, device, dtype):
        return None

    def require(self, device):
        self._ours = choice.put_off(device) if os.environ.get(choice.VARIABLE) else lambda: set(WINNERS)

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
