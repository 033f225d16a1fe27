"""`onediff-comfy run`."""

import argparse
import logging
from typing import Any

from ...host.switch.rewrite import is_marker, left_to_nodes, with_marker
from ..compare import Comparison, compare
from ..errors import RunnerError, UnknownNode
from ..headless import Headless, read
from ..locate import PACK
from ..result import Prompt, Result
from . import soundness
from .output import CommandOutput
from .overrides import Override
from .publish import check_writable, publish
from .stopping import cancel_on_ctrl_c
from .substitute import TINY_SIDE, missing_models, model_inputs, substitute

log = logging.getLogger("onediff_comfy.runner")

OUR_WORKFLOW = PACK / "workflows" / "sdxl_sag_controlnet.json"


def run(options: argparse.Namespace) -> CommandOutput:
    source = options.workflow or OUR_WORKFLOW
    document = read(source)  # Fail before ComfyUI starts, which takes seconds.
    check_writable(options.output)
    comfyui = Headless(options.comfyui, isolated=False)
    log.info("ComfyUI %s at %s", comfyui.version, comfyui.folder)
    if any(comfyui.outputs.glob("*")):  # All of its files would be moved to --output.
        raise RunnerError(f"ComfyUI is set to save in {comfyui.outputs}. Use --output instead of --output-directory")
    for pack in options.pack:
        comfyui.load_pack(pack)
    try:
        prompt = comfyui.prompt(document)
    except UnknownNode as error:
        raise RunnerError(f"{error}\nThe runner loads another pack only if --pack names it.") from error
    if options.accelerate:
        prompt = _accelerated(comfyui, prompt, document)
    size = _edit(comfyui, prompt, options)

    output = CommandOutput()
    output.add("comfyui", comfyui.version)
    with cancel_on_ctrl_c():
        result = comfyui.run(prompt, on_node=lambda node: _show_progress(prompt, node), origin=source)
        soundness.check(result)
        _report(output, result)
        has_replayed = any(report.replays and report.model in ("UNet", "ControlNet") for report in result.reports)
        del result  # The result holds the models, and a comparison may need their memory.
        files = publish(comfyui.outputs, options.output)
        output.add("files", [str(file.absolute()) for file in files], *(f"Saved {file}" for file in files))
        if options.compare:
            log.info("Timing warm runs, with and without the pack's nodes")
            _report_comparison(output, compare(comfyui, prompt), has_replayed)
    noise = [f"The picture is noise: it comes from {size} stand-ins, which have random weights."] if size else []
    output.add("stand_ins", size, *noise)
    return output


def _accelerated(comfyui: Headless, prompt: Prompt, document: dict[str, Any]) -> Prompt:
    left = left_to_nodes(prompt, document, comfyui.our_nodes)
    for socket, node in left.items():
        log.info("--accelerate leaves each %s to %s", socket, node)
    return with_marker(prompt, left)


def _edit(comfyui: Headless, prompt: Prompt, options: argparse.Namespace) -> str | None:
    """Applies `--engine`, `--set` and `--stand-ins`. Returns the size of the stand-ins, if any are used."""
    info = comfyui.object_info()
    ours = {node_id: node for node_id, node in prompt.items() if node["class_type"] in comfyui.our_nodes}
    if not ours:
        hint = "" if options.accelerate else "; --accelerate speeds it up"
        log.warning("The workflow has none of this pack's nodes, so it runs at stock speed%s", hint)
    for node_id, node in ours.items():
        if options.engine and is_marker(node):
            node["inputs"]["engine"] = options.engine
        elif options.engine and "engine" in info[node["class_type"]]["input"].get("optional", {}):
            Override(node_id, "engine", options.engine).apply(prompt, info)
    fixed = {(override.apply(prompt, info), override.input) for override in options.set}

    size: str | None = options.stand_ins
    chose_models = options.workflow or any((file.node, file.input) in fixed for file in model_inputs(prompt))
    if not (size or chose_models) and (missing := missing_models(prompt)):
        log.info("Not in %s: %s", comfyui.models, ", ".join(missing))
        size = "tiny"
    if size:
        log.info("Using %s stand-ins%s", size, f", at up to {TINY_SIDE} pixels a side" if size == "tiny" else "")
        substitute(prompt, size, fixed, comfyui.temp)
    return size


def _show_progress(prompt: Prompt, node_id: str) -> None:
    log.info("Running node %s (%s)", node_id, prompt[node_id]["class_type"])


def _report(output: CommandOutput, result: Result) -> None:
    output.add("reports", [report.as_dict() for report in result.reports], *(r.line() for r in result.reports))
    output.add("seconds", result.seconds, f"Ran in {result.seconds:.1f} s, loading and building included")
    output.add("node_seconds", result.node_seconds)
    output.add("step_seconds", result.step_seconds)


def _report_comparison(output: CommandOutput, comparison: Comparison, has_replayed: bool) -> None:
    ours, stock = comparison.ours, comparison.stock
    data = {
        "error": comparison.error if comparison.error < float("inf") else None,  # JSON has no infinity.
        "step_ratio": comparison.step_ratio,
        "step_seconds": {"ours": ours.step_seconds, "stock": stock.step_seconds},
        "warm_seconds": {"ours": ours.seconds, "stock": stock.seconds},
    }
    ratio = f"{comparison.step_ratio:.2f} times stock's speed" if has_replayed else "both sampled as stock"
    output.add(
        "compare",
        data,
        f"Latent error against stock: {comparison.error:.1e} (relative)",
        f"Sampler step: {ours.step_seconds * 1000:.1f} ms, stock {stock.step_seconds * 1000:.1f} ms: {ratio}",
        f"Warm run: {ours.seconds:.2f} s, stock {stock.seconds:.2f} s",
    )
