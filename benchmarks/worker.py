"""The worker process of one benchmark row, with its own ComfyUI. It must not import torch before ComfyUI starts."""

import argparse
import functools
import gc
import os
import shlex
import statistics
import uuid
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import card
from suites import LORA, SUITES, WORKLOADS, for_row, node

from onediff_comfy.runner.compare import relative_error
from onediff_comfy.runner.headless import Headless
from onediff_comfy.runner.standins import provide_named
from onediff_comfy.runner.standins.transformers import TRANSFORMERS

COMPILING = ("peer", "compiled")
"""The rows that start one process per workload, and compile the workload before anything is timed."""

_DEPTHS = ("depth_single_blocks", "n_layers", "num_layers", "num_blocks")

_side = SimpleNamespace()


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gguf", help="the folder of the ComfyUI-GGUF pack, for the suite `gguf`")
    parser.add_argument("--flags", default="", help="ComfyUI's own flags, as --flags='--highvram'")
    parser.add_argument("--slice", type=int, default=0, help="use only this many SMs, as on an RTX card")
    parser.add_argument("--depth", type=float, default=1, help="the share of a transformer's blocks to keep")
    parser.add_argument("--steps", type=int, help="the number of sampler steps, in place of each workload's own")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")


def start(
    row: str, flags: list[str], workloads: list[str], options: argparse.Namespace, scratch: Path
) -> dict[str, Any]:
    for family, sizes in TRANSFORMERS.items() if options.depth < 1 else ():
        config = sizes[options.size].config
        for name in config.keys() & {*_DEPTHS, "" if family == "sd3" else "depth"}:  # SD3's depth sets its width.
            config[name] = max(1, round(options.depth * config[name]))
    comfyui = Headless(flags=[*shlex.split(options.flags), *flags])
    vars(_side).update(comfyui=comfyui, row=row, options=options, scratch=scratch)
    if options.slice:
        card.keep_to(options.slice)
    from onediff_comfy.engines.cuda import choice
    from onediff_comfy.runner.bench.lora import write_lora

    # The autotuner's timings go beside this row's compiled kernels, while the test models stay in the shared cache.
    choice.cache_folder = lambda: Path(os.environ.get("CUDA_CACHE_PATH", scratch / "kernels")).parent
    loaders = [prompt["loader"] for prompt in map(_prompt, workloads) if "loader" in prompt]
    zoo_loaders = [loader for loader in loaders if loader["class_type"].startswith("Zoo")]
    comfyui.add_nodes(_extra_nodes(row, workloads))
    if any(each["class_type"].startswith("Zoo") for name in workloads for each in _prompt(name).values()):
        comfyui.add_nodes(_zoo_nodes())
    files = [loader["inputs"].get("unet_name", "") for loader in loaders]
    if files := [name for name in files if name.endswith(".gguf")]:
        import gguf_files

        for name in files:
            gguf_files.provide(name, scratch)
        comfyui.load_pack(options.gguf)
    for prompt in map(_prompt, workloads):
        provide_named(prompt)
        if "lora" in prompt and not (lora := comfyui.models / "loras" / LORA).exists():
            write_lora(comfyui.stand_in(prompt["checkpoint"]["inputs"]["ckpt_name"]), lora)
    comfyui.object_info = functools.cache(comfyui.object_info)
    comfyui.object_info()
    for loader in zoo_loaders:  # Generate the weights now, so that no first run pays for that.
        comfyui.run({"loader": loader, "end": node("Discard", value=["loader", 0])})
    gc.collect()
    if row == "fp32":
        return {name: _reference(name) for name in workloads if name != "diffusers"}
    return {"first_s": _run(workloads[0])["seconds"]} if row in COMPILING else {}


def _extra_nodes(row: str, workloads: list[str]) -> dict[str, type]:
    """Returns the benchmark's own nodes. Importing `peer` or `pipeline_nodes` registers theirs."""
    import extra_nodes

    if row == "peer":
        import peer  # noqa: F401
    if "diffusers" in workloads:
        import pipeline_nodes  # noqa: F401
    return extra_nodes.NODES


def _zoo_nodes() -> dict[str, type]:
    """Returns the zoo's nodes, and makes their loaders cache each model for the life of the process."""
    from zoo import building, nodes, upscalers

    building.load_model, building.load_vae = map(functools.cache, (building.load_model, building.load_vae))
    upscalers.load_upscaler = functools.cache(upscalers.load_upscaler)
    return nodes.NODES


def _prompt(name: str, **changes: Any) -> dict[str, Any]:
    prompt = for_row(WORKLOADS[name].prompt(_side.options.size, list(WORKLOADS).index(name)), _side.row)
    inputs = prompt["base"]["inputs"]
    if "model" in inputs:
        prompt["probe"], inputs["model"] = node("FirstCall", model=inputs["model"]), ["probe", 0]
    changes = ({"steps": _side.options.steps} if _side.options.steps else {}) | changes
    inputs.update({key: value for key, value in changes.items() if key in inputs}, again=uuid.uuid4().hex)
    return prompt


def _run(name: str, **changes: Any) -> dict[str, Any]:
    """Runs a workload once. Returns its timings and outputs, which hold no reference to a model."""
    import extra_nodes
    import torch

    extra_nodes.first_calls.clear()
    torch.manual_seed(0)  # Some decoders draw noise.
    result = _side.comfyui.run(_prompt(name, **changes))
    sampled = [latent for key in sorted(result.sampled) for latent in result.sampled[key]]
    sampled = sampled or [result.output("base").cpu()]
    return {
        "seconds": result.seconds,
        "nodes_s": result.node_seconds,
        "steps": result.step_seconds.get("base", extra_nodes.take_steps())[1:],
        "results": sampled,
        "first_call": (extra_nodes.first_calls or sampled)[0].float().cpu(),
        "status": [report.line() for report in result.reports],
    }


def _result_file(row: str, name: str) -> Path:
    return _side.scratch / f"{row}-{name}.pt"


def _reference(name: str) -> float:
    """Runs one step in fp32, saves the first model call's output, and returns the step's FLOPs."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    torch.backends.cudnn.allow_tf32, counter = False, FlopCounterMode(display=False)
    torch.save(_run(name, steps=1)["first_call"], _result_file("fp32", name))
    prompt = {key: each for key, each in _prompt(name, steps=1).items() if not key.startswith("end")}
    with nullcontext() if name in SUITES["gguf"] else counter:  # GGUF's tensors fail under the counter.
        _side.comfyui.run(prompt | {"end": node("Discard", value=["base", 0])})
    _side.comfyui.free_memory()
    return counter.get_total_flops()


def measure(name: str) -> dict[str, Any]:
    import torch

    left_over = 0.0
    if WORKLOADS[name].is_alone:
        card.reset_peak()
        left_over = card.peak()
    options, first = _side.options, _run(name)
    entry = {"first_s": first["seconds"], "first_nodes_s": first["nodes_s"], "status": first["status"]}
    entry["title"], runs = WORKLOADS[name].title, [first]
    if WORKLOADS[name].is_warmed:
        card.reset_peak()
        runs = [_run(name), _run(name)]
        same = [all(map(torch.equal, run["results"], runs[-1]["results"])) for run in (first, runs[0])]
        entry |= {"warm_s": min(run["seconds"] for run in runs), "peak_gib": card.peak() - left_over, "repeats": same}
    steps = [1000 * seconds for run in runs for seconds in run["steps"]]
    node_ms = {key: 1000 * min(run["nodes_s"].get(key, 0) for run in runs) for key in ("base", "decode picture")}
    entry |= {"ms": statistics.median(steps or [node_ms["base"]]), "node_ms": node_ms["base"]}
    entry |= {"decode_ms": node_ms["decode picture"], "spread_ms": statistics.pstdev(steps or [0])}
    torch.save(first["results"], _result_file(_side.row, name))
    if (baseline := _result_file(options.rows[0], name)).exists():
        entry["distance"] = max(map(relative_error, first["results"], torch.load(baseline)))
    if (reference := _result_file("fp32", name)).exists():
        entry["error"] = relative_error(first["first_call"], torch.load(reference))
    if options.slow_host and steps:
        with card.slowed_cpu():
            entry["slow_ms"] = 1000 * statistics.median(_run(name)["steps"])
    return entry | ({"profile": card.timeline(lambda: _run(name))} if options.profile else {})


def tidy(name: str) -> None:
    """Frees memory after a workload, as ComfyUI's server does between prompts."""
    _side.comfyui.free_memory() if WORKLOADS[name].is_alone else gc.collect()


def machine() -> dict[str, Any]:
    from onediff_comfy.runner.bench.machine import facts

    inside = {"TFLOP/s of the slice": card.check_that_graphs_stay_inside()} if _side.options.slice else {}
    rate = {"TFLOP/s": card.sustained_tflops()} if "fp32" in _side.options.rows and facts()["GPU"] else {}
    return {"ComfyUI": _side.comfyui.version, **facts(), **inside, **rate}
