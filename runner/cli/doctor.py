"""`onediff-comfy doctor`: reports what is installed, what works, and how to fix the rest."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..headless import Headless
from ..locate import driver_sees_gpu
from .output import CommandOutput

_OLD_PACK = "onediff_comfy_nodes"


def doctor(options: argparse.Namespace) -> CommandOutput:
    comfyui = Headless(options.comfyui, isolated=False)

    import comfy.model_management
    import folder_paths
    import torch

    from ..bench import machine
    from .engine_check import check_engines

    device, dtype = comfy.model_management.get_torch_device(), comfy.model_management.unet_dtype(model_params=-1)
    output = CommandOutput()
    facts = {"ComfyUI": f"{comfyui.version} at {comfyui.folder}", **machine.facts()}
    facts["Python"] = f"{facts['Python']} at {sys.executable}"
    for name, value in facts.items():
        output.add(name.lower(), value, f"{name:<10} {value or 'none'}")
    check_engines(output, device, dtype)

    warnings = [
        f"{pack} is the old onediff pack, whose nodes have the same ids as ours. Move it out of custom_nodes"
        for pack in old_packs(map(Path, folder_paths.get_folder_paths("custom_nodes")))
    ]
    if driver_sees_gpu() and torch.version.cuda is None:
        warnings.append("There is an NVIDIA GPU, but this torch has no CUDA. Install a CUDA build of torch")
    if failures := comfyui.import_failures():
        warnings.append(failures)
    output.add("warnings", warnings, *(f"Warning: {warning}" for warning in warnings))
    return output


def old_packs(custom_nodes: Iterable[Path]) -> Iterator[Path]:
    """Yields the copies of onediff's own pack that ComfyUI would load, whatever their folders are called."""
    for entry_point in (file for folder in custom_nodes for file in sorted(folder.glob("*/__init__.py"))):
        pack = entry_point.parent
        is_old = pack.resolve().name == _OLD_PACK or b"OneDiffCheckpointLoaderSimple" in entry_point.read_bytes()
        if is_old and pack.suffix != ".disabled":
            yield pack
