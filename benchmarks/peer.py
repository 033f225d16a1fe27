"""The strongest competing setup: Inductor on each block, channels last, and one CUDA graph around each model call.

It gets every advantage: resident weights, static shapes, cuDNN's attention, no guards against LoRAs or patches, and
special code that passes SAG's attention map out of the graph.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import comfy.ops
import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, ResBlock, Upsample
from extra_nodes import as_node
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from onediff_comfy.register_comfy.patches import cells

torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 512
torch._dynamo.config.allow_unspec_int_on_nn_module = False
getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", []).sort(key=lambda backend: backend != SDPBackend.CUDNN_ATTENTION)


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _transformer_body(block: nn.Module, x: Tensor, context: Tensor, options: dict[str, Any]) -> Tensor:
    return _channels_last(SpatialTransformer.forward(block, x, context, options))


def _transformer(block: nn.Module, x: Tensor, context: Tensor, options: dict[str, Any]) -> Tensor:
    """Calls the compiled transformer. Only a patched one gets `options`, because each new value would recompile it."""
    patched = any(key[:2] == options.get("block") for key in options.get("patches_replace", {}).get("attn1", ()))
    kept = {name: options[name] for name in ("block", "patches_replace", "cond_or_uncond")} if patched else {}
    return _compiled(_transformer_body)(block, _channels_last(x), context, kept)


def _compile_blocks(model: nn.Module) -> None:
    model.eval().to(memory_format=torch.channels_last)
    for block in model.modules():
        if isinstance(block, SpatialTransformer):
            block.forward = partial(_transformer, block)
        elif isinstance(block, ResBlock):
            block.forward = partial(_compiled(ResBlock._forward), block)
        elif isinstance(block, (Upsample, Downsample)):
            block.forward = partial(_compiled(type(block).forward), block)


class Graphed:
    """Captures a function into one CUDA graph for each set of input shapes, and replays it."""

    def __init__(self) -> None:
        self._graphs: dict[Any, Any] = {}

    def __call__(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        leaves, spec = tree_flatten(inputs)
        key = tuple(getattr(leaf, "shape", None) for leaf in leaves)
        if key not in self._graphs:
            static = tree_map_only(Tensor, lambda t: _channels_last(t).clone() if t.ndim == 4 else t.clone(), leaves)
            function(tree_unflatten(static, spec))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outputs = function(tree_unflatten(static, spec))
            self._graphs[key] = graph, static, outputs
        graph, static, outputs = self._graphs[key]
        for buffer, leaf in zip(static, leaves, strict=True):
            if isinstance(leaf, Tensor):
                buffer.copy_(leaf)
        graph.replay()
        return outputs


@as_node
def peer_model(model: Any) -> Any:
    def wrapper(executor: Any, *args: Any, **_: Any) -> Tensor:
        options = args[-1]
        maps = [cells(sag)["attn_scores"] for sag in options.get("patches_replace", {}).get("attn1", {}).values()]
        output, scores = graphed(lambda given: (executor(*given, options), [c.cell_contents for c in maps]), args[:-1])
        for cell, value in zip(maps, scores, strict=True):
            cell.cell_contents = value
        return output.contiguous()

    model, graphed = model.clone(), Graphed()
    _compile_blocks(model.model.diffusion_model)
    model.add_wrapper("diffusion_model", wrapper)
    return model


@as_node
def peer_control_net(control_net: Any) -> Any:
    network, graphed = control_net.control_model, Graphed()
    _compile_blocks(network)
    network.forward = lambda **inputs: graphed(lambda given: type(network).forward(network, **given), inputs)
    return control_net
