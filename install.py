"""ComfyUI-Manager runs this once, after requirements.txt. On Windows it adds Triton, where that is safe."""

import runpy
import subprocess
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).absolute().with_name("__main__.py")))["import_clone"]()
    triton_setup = import_module("onediff_comfy.engines.cuda.triton_setup")
    if triton_setup.is_safe_to_install():
        subprocess.run(triton_setup.install_command())  # The pack works without Triton, so a failure is not ours.
