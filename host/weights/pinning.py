"""Keeps offloaded weights in pinned RAM, from which they stream much faster.

ComfyUI unpins them all when any clone of their patcher is dropped, and they stay unpinned until it unloads the model.
Our node adds a clone, so it would trigger this after workflow edits in which stock drops no clone.
"""

from typing import Any

from .dynamic import is_dynamic


def restore(patcher: Any) -> None:
    if not hasattr(patcher, "pinned") or is_dynamic(patcher) or not patcher.model.model_lowvram:
        return
    for path, module in patcher.model.named_modules():
        if hasattr(module, "prev_comfy_cast_weights"):  # The loader sets this on the modules that it leaves in RAM.
            for key, _ in module.named_parameters(path, recurse=False):
                if key not in patcher.pinned:
                    patcher.pin_weight_to_device(key)
