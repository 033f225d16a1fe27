"""Tiny GGUF models. They are loaded by our look-alike pack, or by the real one if `GGUF_PACK` names its folder."""

import itertools
import os
import re
import sys
from pathlib import Path
from types import CodeType

import torch

from onediff_comfy.deploy.guards import check
from onediff_comfy.register_comfy import gguf
from onediff_comfy.register_comfy.sources import fingerprint

from .workflows import custom_node

REAL_PACK = os.environ.get("GGUF_PACK")
MIXED = " ".join([*gguf.BLOCK_SIZES, "BF16", "F16", "F32"])
_IN_A_BLOCK = re.compile(r"(blocks?|layers)\.\d")
_ARCHITECTURES = {"z_image": "lumina2"}


def install(comfyui, monkeypatch):
    """Returns the module that holds the pack's layer classes."""
    if REAL_PACK:
        import nodes

        # The real pack unpacks in fp16 even for an fp32 model, which the check allows only on a GPU.
        monkeypatch.setattr(check, "_TOLERANCE_OTHERWISE", check._TOLERANCE_TF32)
        if "UnetLoaderGGUF" not in nodes.NODE_CLASS_MAPPINGS:
            comfyui.load_pack(REAL_PACK)
        return sys.modules[nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"].__module__.replace(".nodes", ".ops")]
    from .look_alikes import gguf_pack

    monkeypatch.setattr(
        gguf, "KNOWN", set(map(fingerprint, _functions(gguf_pack.__loader__.get_code(gguf_pack.__name__))))
    )
    return gguf_pack


def _functions(code):
    for inner in filter(lambda each: isinstance(each, CodeType), code.co_consts):
        yield from [inner, *_functions(inner)]


def shapes_of(family):
    from onediff_comfy.runner.standins import catalogue, weights

    shapes = weights.shapes_of(catalogue.parse(f"tiny_{family}.safetensors"))
    return {
        name: shape for name, shape in shapes.items() if not name.startswith(("conditioner.", "first_stage_model."))
    }


@custom_node
def gguf_model(family="flux", types="Q4_K", dequant_dtype="default"):
    """Loads a tiny GGUF model whose block matrices cycle through the quantisation `types`."""
    import folder_paths
    import nodes

    from onediff_comfy.runner.standins import provide
    from onediff_comfy.runner.standins.gguf_files import write_gguf

    provide(f"tiny_{family}.safetensors")  # Teaches ComfyUI's loader the tiny architecture.
    path = Path(folder_paths.models_dir, "diffusion_models", f"{family} {types}.gguf")
    kinds = itertools.cycle(types.split())
    if not path.exists():
        architecture = _ARCHITECTURES.get(family, family)
        write_gguf(
            path, architecture, shapes_of(family), lambda name: next(kinds) if _IN_A_BLOCK.search(name) else "F16"
        )
    if REAL_PACK:
        return nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUFAdvanced"]().load_unet(path.name, dequant_dtype)[0]
    from .look_alikes import gguf_pack

    return gguf_pack.load(path, getattr(torch, dequant_dtype, None))
