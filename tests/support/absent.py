"""Imitates a user's environment, which lacks the packages that only our wheel and our tests install."""

import os

NOT_IN_COMFYUI = ("onediff", "diffusers", "accelerate", "peft", "triton")


def without(folder, *packages):
    """Returns a PYTHONPATH under which a new process cannot import `packages`."""
    (folder / "absent").mkdir()
    lines = [
        f"import sys, einops._backends\nsys.modules.update(dict.fromkeys({packages}))",
        "einops._backends.OneFlowBackend.framework_name = None  # einops would take our entry for the package.",
    ]
    (folder / "absent" / "sitecustomize.py").write_text("\n".join(lines))
    return os.pathsep.join(filter(None, [str(folder / "absent"), os.environ.get("PYTHONPATH")]))
