"""Collects the system information for a report. Import this after ComfyUI has started."""

import os
import platform
from importlib import metadata

import comfy.model_management as manager
import torch
from comfy.ldm.modules import attention

from ...engines.cuda import choice
from ...engines.cuda.support import require_kernels
from ...graph.fallback import Fallback


def facts() -> dict[str, str | None]:
    """Returns versions and hardware by label. The value is None for a component that is absent."""
    device = manager.get_torch_device()
    on_gpu = device.type == "cuda"
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device)) if on_gpu else (0, 0)
    return {
        "System": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "GPU": torch.cuda.get_device_name(device) if on_gpu else None,
        "VRAM": f"{free:.1f} of {total:.1f} GiB free" if on_gpu else None,
        "Allocator": torch.cuda.get_allocator_backend() if on_gpu else None,
        "Attention": attention.optimized_attention.__name__.removeprefix("attention_"),
        "Flags": os.environ.get("COMFYUI_ARGS") or None,
        "OneFlow": _version("oneflow"),
        "onediff": _version("onediff"),
    }


def kernel_choice() -> str:
    try:
        require_kernels(device := manager.get_torch_device())
        return "\n".join(choice.describe(device))
    except Fallback as fallback:
        return str(fallback)


def _version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)
