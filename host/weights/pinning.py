"""Keeps offloaded weights in page-locked RAM, from which they stream much faster.

ComfyUI unlocks them all when any clone of their patcher is dropped, and leaves them so until it unloads the model.
Our node adds a clone, and so would bring that about in edits of a workflow where stock drops none.
"""

from typing import Any

from .dynamic import is_dynamic


def restore(patcher: Any) -> None:
    if not hasattr(patcher, "pinned") or is_dynamic(patcher) or not patcher.model.model_lowvram:
        return
    for path, module in patcher.model.named_modules():
        if hasattr(module, "prev_comfy_cast_weights"):  # Marks what the loader left in RAM.
            for key, _ in module.named_parameters(path, recurse=False):
                if key not in patcher.pinned:
                    patcher.pin_weight_to_device(key)
