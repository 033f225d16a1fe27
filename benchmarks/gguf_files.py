"""The GGUF files that the benchmarks load through the ComfyUI-GGUF pack. Import this after ComfyUI has started."""

import re
from pathlib import Path

import folder_paths
from filelock import FileLock

from onediff_comfy.runner.standins import catalogue, loading, weights
from onediff_comfy.runner.standins.gguf_files import write_gguf
from zoo import DENOISERS, building
from zoo.entries import sized

_ARCHITECTURES = {"z_image": "lumina2", "WAN21_T2V": "wan"}
_IN_A_BLOCK = re.compile(r"(blocks?|layers|refiner)\.\d.*\.weight$")


def provide(name: str, folder: Path) -> None:
    """Writes `SIZE-FAMILY-TYPE.gguf` once for all rows. As in published files, the blocks' matrices are quantised."""
    size, family, kind = Path(name).stem.split("-")
    loading.enable()
    with FileLock(folder / f"{name}.lock"):
        if not (path := folder / name).exists():
            architecture = _ARCHITECTURES.get(family, family)
            write_gguf(
                path, architecture, _shapes(size, family), lambda key: kind if _IN_A_BLOCK.search(key) else "F16"
            )
    folder_paths.add_model_folder_path("diffusion_models", str(folder))


def _shapes(size: str, family: str) -> weights.Shapes:
    if stand_in := catalogue.parse(f"{size}_{family}.safetensors"):
        shapes = weights.shapes_of(stand_in)
        return {key: shape for key, shape in shapes.items() if not key.startswith(("conditioner.", "first_stage"))}
    network = building.empty_network(family, sized(DENOISERS, family, size), "meta")
    return {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
