"""Nodes that only the benchmarks need. Import this after ComfyUI has started."""

import inspect
import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from comfy.ldm.modules.attention import optimized_attention

from onediff_comfy.host.status.timing import Instant
from onediff_comfy.runner.bench.timing import Discard
from onediff_comfy.runner.standins.transformers import TRANSFORMERS, conditioning

first_calls: list[torch.Tensor] = []
"""The denoiser's first output since this list was last cleared."""
step_ends: list[Any] = []
"""The end of each step, as an `Instant`, from nodes that run their own loop instead of a sampler."""

_RESIDUAL_WRITERS = ("out_layers.3", "to_out.0", "ff.net.2", "proj_in", "attn.proj", "_mlp.2", "linear2")
_OUTLIER_CHANNELS = [3, 17]
NODES: dict[str, type] = {"Discard": Discard}


class _AnyType(str):
    def __ne__(self, other: object) -> bool:
        return False


def as_node(function: Callable[..., Any]) -> None:
    """Registers `function` in `NODES` as a ComfyUI node, under its name in CamelCase."""
    inputs, name = dict.fromkeys(inspect.signature(function).parameters, (_AnyType("*"),)), function.__name__
    members = {"INPUT_TYPES": lambda: {"required": inputs}, "RETURN_TYPES": (_AnyType("*"),), "FUNCTION": "run"}
    NODES[name.title().replace("_", "")] = type(name, (), members | {"run": lambda _, **given: (function(**given),)})


def take_steps() -> list[float]:
    seconds = [end.since(start) for start, end in itertools.pairwise(step_ends)]
    step_ends.clear()
    return seconds


@as_node
def unchanged(value: Any) -> Any:
    return value


@as_node
def first_call(model: Any) -> Any:
    def keep(executor: Any, *args: Any, **kwargs: Any) -> Any:
        output = executor(*args, **kwargs)
        if not first_calls:
            first_calls.append((output[0] if isinstance(output, list) else output).clone())
        return output

    model = model.clone()
    model.add_wrapper("diffusion_model", keep)
    return model


@as_node
def image_prompt(model: Any) -> Any:
    """Patches every cross-attention as IPAdapter does: it reads sigma on the CPU and attends to four more tokens."""

    def patch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        weight = 0.5 if options["sigmas"].cpu()[0].item() > 0.5 else 0.25
        extra = optimized_attention(q, k[:, :4] * weight, v[:, :4] * weight, options["n_heads"])
        return optimized_attention(q, k, v, options["n_heads"]) + extra

    model = model.clone()
    for block in [("middle", 0), *((side, index) for side in ("input", "output") for index in range(9))]:
        model.set_model_attn2_replace(patch, *block)
    return model


@as_node
def large_channels(model: Any) -> Any:
    """Scales two channels of every write to a residual stream by 100, like the outliers of trained weights."""
    lora = {}
    for name, weight in model.model.state_dict().items():
        if name.endswith(tuple(f"{layer}.weight" for layer in _RESIDUAL_WRITERS)):
            up, layer = 99 * torch.eye(len(weight))[:, _OUTLIER_CHANNELS], name.removesuffix(".weight")
            lora |= {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": weight[_OUTLIER_CHANNELS].float()}
    return comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0]


@as_node
def seeded_prompt(family: str, size: str, tokens: int, seed: int) -> Any:
    # Flux's default guidance of 3.5 is rounded in bf16, and that would hide every other error against fp32.
    return conditioning(TRANSFORMERS[family][size], tokens, seed, guidance=4.0)


@as_node
def seeded_video(frames: int, height: int, width: int) -> Any:
    return {"samples": torch.randn(1, 16, frames, height, width, generator=torch.Generator().manual_seed(0))}


@as_node
def upscale_one_tile(upscale_model: Any, image: torch.Tensor) -> Any:
    """Calls the upscaler on one tile, as Upscale Image does. Each call but the first counts as a step."""
    comfy.model_management.load_models_gpu([upscale_model.patcher], force_full_load=True)
    tile = image.movedim(-1, -3).to(upscale_model.patcher.load_device)
    step_ends.append(Instant(tile.device))
    for _ in range(4 if sum(each.numel() for each in upscale_model.model.parameters()) < 1e7 else 2):
        result = upscale_model(tile)
        step_ends.append(Instant(tile.device))
    return result[..., :256, :256].cpu()


@as_node
def guided_and_chunked(model: Any) -> Any:
    """Replaces two forwards in each of Wan's blocks, as low-VRAM workflows do.

    The cross-attention gets NAG, and the feed-forward runs on half the tokens at a time.
    """

    def guided(self: Any, x: torch.Tensor, context: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        q, options = self.norm_q(self.q(x)), kwargs["transformer_options"]
        wanted, unwanted = (
            optimized_attention(q, self.norm_k(self.k(text)), self.v(text), self.num_heads, transformer_options=options)
            for text in (context, context.flip(2))
        )
        pushed = torch.lerp(unwanted, wanted, 11.0)
        growth = pushed.norm(1, -1, keepdim=True) / wanted.norm(1, -1, keepdim=True)
        return self.o(torch.lerp(wanted, pushed * (2.5 / growth).clamp(max=1), 0.25))

    def chunked(self: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.nn.Sequential.forward(self, part) for part in x.chunk(2, 1)], 1)

    model = model.clone()
    for number, block in enumerate(model.get_model_object("diffusion_model").blocks):
        for part, forward in (("cross_attn", guided), ("ffn", chunked)):
            path = f"diffusion_model.blocks.{number}.{part}.forward"
            model.add_object_patch(path, MethodType(forward, getattr(block, part)))
    return model
