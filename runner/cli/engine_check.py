"""Checks each engine against torch, on a small network with a UNet's layers."""

import torch
from torch import nn
from torch.nn import functional

from ...deploy.backends import ENGINES, choose, deploy_module
from ...engines.cuda import choice
from ...graph.fallback import Fallback
from ..compare import relative_error
from .kernel_check import check_kernels
from .output import CommandOutput

_CHANNELS = 64
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
_FLOAT32_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-3}  # A GPU's convolutions round to TF32.


class _TestNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolve = nn.Sequential(
            nn.GroupNorm(8, _CHANNELS), nn.SiLU(), nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1)
        )
        self.mix = nn.Linear(_CHANNELS, _CHANNELS)
        self.norm = nn.LayerNorm(_CHANNELS)
        self.project = nn.Linear(_CHANNELS, 2 * _CHANNELS)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.convolve(x).flatten(2).transpose(1, 2).contiguous()
        value, gate = self.project(self.norm(tokens + self.mix(tokens))).chunk(2, dim=-1)
        return value * functional.gelu(gate)


def check_engines(output: CommandOutput, device: torch.device, dtype: torch.dtype) -> None:
    """Adds the state of each engine to `output`. Only an available engine that is wrong or raises fails the command."""
    engines = {}
    for name in ENGINES:
        try:
            if reason := ENGINES[name].why_unavailable(device, dtype):
                raise Fallback(reason)
            ENGINES[name].require(device)
            state, detail = check(name, device, dtype)
        except Fallback as fallback:
            state, detail = "unavailable", str(fallback)
        engines[name] = {"state": state, "detail": detail}
        output.ok &= state != "broken"
    output.add("engines", engines, *(f"Engine {name}: {e['state']}: {e['detail']}" for name, e in engines.items()))
    if device.type == "cuda" and engines["cuda"]["state"] != "unavailable":
        calls, faults = check_kernels(device)
        summary = f"Kernels: {calls - len(faults)} of {calls} calls agree with torch"
        output.add("kernels", {"calls": calls, "faults": faults}, summary, *(f"  {fault}" for fault in faults))
        output.ok &= not faults
        chosen = choice.describe(device)
        output.add("choice", "; ".join(chosen), "Kernel choice:", *(f"  {line}" for line in chosen))
    try:
        picked = choose("auto", device, dtype).name
    except Fallback:
        picked = "stock"
    output.add("auto", picked, f"auto picks {picked} for {str(dtype).removeprefix('torch.')} models on {device}")


@torch.inference_mode()
def check(engine: str, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    torch.manual_seed(0)
    module = _TestNetwork().to(device, dtype).eval()
    try:
        deployed = deploy_module(module, engine)
        inputs = torch.randn(3, 2, _CHANNELS, 16, 16, device=device, dtype=dtype)
        error = max(relative_error(deployed(x.clone()), module(x)) for x in inputs)
    except Exception as failure:  # The doctor reports any failure instead of raising it.
        return "broken", f"{type(failure).__name__}: {failure}"
    if not deployed.report.in_graphs:
        return "broken", deployed.report.line()
    tolerance = _TOLERANCES.get(dtype) or _FLOAT32_TOLERANCE[device.type]
    detail = "; ".join([f"its error against torch is {error:.1e}", *sorted(deployed.report.notes)])
    return "works" if error <= tolerance else "broken", detail
