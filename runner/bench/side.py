"""One side of `onediff-comfy bench`: a few prompts in one ComfyUI, with or without our nodes."""

import gc
import logging
from dataclasses import dataclass

from .. import standins
from ..headless import Headless
from .queues import SHORT_DAY, Files, prompt
from .timing import Timing, time_queue

log = logging.getLogger("onediff_comfy.runner")

_LORA = "onediff_comfy_bench.safetensors"


@dataclass(frozen=True)
class Side:
    facts: dict[str, str | None]
    checkpoint: str
    timings: list[Timing]
    """One timing for each workload of `SHORT_DAY`."""
    transformer: Timing


def shrink_for(checkpoint: str) -> int:
    stand_in = standins.parse(checkpoint)
    return 8 if stand_in and stand_in.size == "tiny" else 1


def measure(comfyui: Headless, named: str | None, *, ours: bool) -> Side:
    import folder_paths

    from . import checkpoint, flux, lora, machine

    comfyui.add_nodes({"SeededFlux": flux.SeededFlux})
    facts = {"ComfyUI": comfyui.version, **machine.facts()}
    name = checkpoint.choose(named, on_gpu=facts["GPU"] is not None)
    (loras := comfyui.temp / "loras").mkdir(exist_ok=True)
    lora.write_lora(checkpoint.file_of(name), loras / _LORA)
    folder_paths.add_model_folder_path("loras", str(loras))
    timings = []
    for seed, queue in enumerate(SHORT_DAY):
        gc.collect()  # ComfyUI's server also collects between prompts.
        nodes = prompt(queue, Files(name, lora=_LORA), seed, ours=ours, shrink=shrink_for(name))
        timings.append(time_queue(comfyui, nodes))
        log.info("%s, %s: %.1f s", "onediff-comfy" if ours else "Stock", queue.title, timings[-1].seconds)
    comfyui.free_memory()
    transformer = time_queue(comfyui, flux.prompt("tiny" if shrink_for(name) > 1 else "full", ours=ours))
    if ours and facts["GPU"]:  # Read the choice last, so that autotuning counts towards the first prompt.
        facts["Kernel choice"] = machine.kernel_choice()
    return Side(facts, name, timings, transformer)
