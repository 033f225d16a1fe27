"""Checks whether the installed OneFlow supports a device and a dtype."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from functools import cache

import torch

from ...graph.fallback import Reason
from . import runtime

_INSTALL = (
    "on Linux with Python 3.10, "
    "pip install oneflow==0.9.0 'numpy<2' 'protobuf<4' nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11"
)
_DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.float16)}
_TRIAL = """
import sys, torch, oneflow as flow
x = flow.ones(1, 8, 8, 8, device=sys.argv[1])
y = flow.nn.functional.conv2d(x, flow.ones(8, 8, 1, 1, device=x.device)) @ x
sys.exit(int(torch.from_dlpack(flow.to_dlpack(y.sum().cpu().reshape(1))).item() != 8**5))
"""
_TRIAL_SECONDS = 60


def why_unavailable(device: torch.device, dtype: torch.dtype) -> Reason | None:
    if importlib.util.find_spec("oneflow") is None:
        return Reason("OneFlow is not installed", _INSTALL)
    if (version := _version()) and tuple(map(int, version.split(".")[:2])) < (0, 9):
        return Reason(f"OneFlow {version} is too old", _INSTALL)
    if device.type not in _DTYPES:
        return Reason(f"OneFlow cannot drive {device.type} devices")
    if dtype not in _DTYPES[device.type]:
        return Reason(f"OneFlow cannot compute in {dtype} on {device.type}", "start ComfyUI with --force-fp32")
    if device.type == "cuda" and not passes_trial(f"cuda:{device.index or 0}"):
        return Reason(f"the installed OneFlow cannot compute on {device}", "install a build for this card and driver")
    try:
        runtime.load()
    except ImportError as error:
        return Reason(f"OneFlow does not import: {error}", _INSTALL)
    return None


@cache
def passes_trial(device: str) -> bool:
    """Runs a smoke test in a subprocess, because OneFlow aborts the process on a GPU that it has no kernels for."""
    command = [sys.executable, "-c", _TRIAL, device]
    try:
        return subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@cache
def _version() -> str | None:
    try:
        return importlib.metadata.version("oneflow")
    except importlib.metadata.PackageNotFoundError:
        return None
