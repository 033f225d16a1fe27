"""Whole images on a card that is filled until 12 or 8 GB are left: stock and ours by turns, in one ComfyUI.

The host's speed drifts by more than the differences of interest, so rows in processes of their own would not do.
"""

import argparse
import shlex
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import worker
from workloads import WORKS, Work, checkpoint_name, prompt

_CONTEXT = 512 << 20  # About what a process takes before its first tensor.
_SETTLING_STEPS = 3


@dataclass(frozen=True)
class Case:
    title: str
    work: Work
    gibibytes: int
    loaded_first: str = "SDXL"
    """The class of the model that keeps its weights in VRAM, where ComfyUI leaves that to chance."""


_HEADLINE, _PLAIN = (replace(WORKS[name], steps=16) for name in ("headline", "plain"))

CASES = {
    "headline12": Case("SAG + ControlNet, 12 GB", _HEADLINE, 12),
    "brief12": Case("SAG + ControlNet, 12 GB, 4 steps", replace(_HEADLINE, steps=4), 12),
    "plain8": Case("Plain, 8 GB", _PLAIN, 8),
    "brief8": Case("Plain, 8 GB, 4 steps", replace(_PLAIN, steps=4), 8),
    "batch8": Case("Plain, 8 GB, batch 6", replace(_PLAIN, batch=6), 8),
    "headline8": Case("SAG + ControlNet, 8 GB", _HEADLINE, 8),
    "streamed8": Case("SAG + ControlNet, 8 GB, UNet offloaded", _HEADLINE, 8, "ControlNet"),
}


@contextmanager
def small_card(comfyui: Any, case: Case) -> Iterator[None]:
    import comfy.model_management as manager
    import torch
    from comfy.model_patcher import ModelPatcher

    comfyui.free_memory()  # Our nodes look at the card's size when they run.
    size, total, ballast = case.gibibytes << 30, manager.get_total_memory, []
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        ballast.append(torch.empty(torch.cuda.mem_get_info()[0] - size + _CONTEXT, dtype=torch.uint8, device="cuda"))
    with (
        mock.patch.object(manager, "get_total_memory", lambda device: total(device) if device.type == "cpu" else size),
        # ComfyUI 0.3.75 loads a set of models.
        mock.patch.object(ModelPatcher, "__hash__", lambda patcher: type(patcher.model).__name__ != case.loaded_first),
    ):
        yield
    ballast.clear()


@contextmanager
def offloads() -> Iterator[list[str]]:
    """What each load leaves in RAM. Unlike a time, this does not depend on who else uses the machine."""
    import comfy.model_management as manager

    load, found = manager.load_models_gpu, []

    def noting(models: Any, *args: Any, **kwargs: Any) -> None:
        load(models, *args, **kwargs)
        left = {type(model.model).__name__: int(model.model_size() - model.loaded_size()) >> 20 for model in models}
        if any(left.values()):
            found.append(f"MiB offloaded {left}, pinned {manager.TOTAL_PINNED_MEMORY >> 20}")

    with mock.patch.object(manager, "load_models_gpu", noting):
        yield found


def measure(comfyui: Any, case: Case, size: str, rounds: int) -> str:
    """A line of the table. A brief image after each change of sides loads what the timed one would find loaded."""
    import comfy.model_management as manager

    from onediff_comfy.runner.compare import relative_error

    seconds: dict[str, list[float]] = {"stock": [], "ours": []}
    latents, statuses = {}, []
    with small_card(comfyui, case):
        previous = None
        for turn in range(2 * rounds):
            row = "ours" if turn % 4 in (1, 2) else "stock"
            if row != previous:
                manager.unload_all_models()  # Else dropping the other side's nodes leaves offloaded weights unpinned.
                comfyui.run(prompt(replace(case.work, steps=_SETTLING_STEPS), row, size), resample=True)
            with offloads() as offloaded:
                run, previous = comfyui.run(prompt(case.work, row, size), resample=True), row
            seconds[row].append(run.seconds)
            latents[row], statuses = run.latents[0], [report.line() for report in run.reports] or statuses
            nodes = ", ".join(f"{node} {run.node_seconds[node]:.2f}" for node in ("sampler", "decode"))
            print(f"{case.title}, {row}: {run.seconds:.2f} s ({nodes})", *offloaded, sep="; ", flush=True)
            del run  # It holds the models.
    print(*statuses, sep="\n", flush=True)
    cells = [f"{statistics.median(times):.2f} ± {(max(times) - min(times)) / 2:.2f}" for times in seconds.values()]
    ratio = statistics.median(seconds["ours"]) / statistics.median(seconds["stock"])
    distance = relative_error(latents["ours"], latents["stock"])
    return f"| {case.title} | {' | '.join(cells)} | {ratio:.2f} | {distance:.1e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="timed images for each side")
    parser.add_argument("--flags", default="", help="ComfyUI's own flags, as --flags='--lowvram'")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    comfyui = worker.start("ours", options.size, shlex.split(options.flags), {})
    comfyui.stand_in(checkpoint_name(_HEADLINE, options.size))
    print(worker.machine(), flush=True)
    comfyui.run(prompt(_HEADLINE, "ours", options.size))  # Compiles the kernels.
    lines = [measure(comfyui, CASES[name], options.size, options.rounds) for name in options.cases]
    print("| Image, s | Stock | Ours | Ours / stock | Distance |", "|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
