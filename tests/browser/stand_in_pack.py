"""A custom node file for the test server. It puts tiny stand-ins where the main workflow looks for its models."""

import runpy
import shutil
from pathlib import Path

import folder_paths

runpy.run_path(str(Path(__file__).resolve().parents[2] / "__main__.py"))["import_clone"]()

from onediff_comfy.runner import standins  # noqa: E402

for stand_in, model in {
    "tiny_sdxl.safetensors": "checkpoints/sd_xl_base_1.0.safetensors",
    "tiny_controlnet.safetensors": "controlnet/diffusers_xl_canny_full.safetensors",
}.items():
    target = Path(folder_paths.models_dir, model)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(standins.provide(stand_in), target)
standins.draw_picture(Path(folder_paths.get_input_directory(), "example.png"))

NODE_CLASS_MAPPINGS = {}
