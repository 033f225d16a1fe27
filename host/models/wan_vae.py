"""The model family of Wan's VAEs, which Qwen-Image and Anima use too. Their blocks mutate a list of cached frames."""

from typing import Any

from torch import nn

from ...deploy.call import Call, OnBreak
from ...deploy.model.proxy import Kind
from ...deploy.report import Work
from ...graph.recorder import Recorder
from .family import Family
from .work import by_layer

_RESAMPLERS = (".resample", ".avg_shortcut")


def vae() -> Family:
    from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
    from comfy.ldm.wan import vae as wan
    from comfy.ldm.wan import vae2_2 as newer

    residual_blocks, coders = (wan.ResidualBlock, newer.ResidualBlock), (wan.Decoder3d, newer.Decoder3d)
    containers = (*coders, wan.Encoder3d, newer.Encoder3d, wan.Resample, newer.Resample, nn.Sequential, nn.SiLU)

    def classify(path: str, module: nn.Module) -> Kind:
        if isinstance(module, wan.AttentionBlock):  # The other attention functions size their chunks by free memory.
            return Kind.BLOCK if module.optimized_attention is pytorch_attention else Kind.OTHER
        if isinstance(module, (*residual_blocks, wan.CausalConv3d, wan.RMS_norm)) or path.endswith(_RESAMPLERS):
            return Kind.BLOCK
        contains = isinstance(module, (*containers, newer.Up_ResidualBlock, newer.Down_ResidualBlock))
        return Kind.CONTAINER if contains else Kind.OTHER

    def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if isinstance(module, (*residual_blocks, wan.AttentionBlock)) and len(args) == 3 and args[1] is not None:
            slots = sum(isinstance(layer, wan.CausalConv3d) for layer in getattr(module, "residual", ()))
            return CachingCall(module, args, kwargs, slots)
        return Call(module, args, kwargs)

    def work(network: nn.Module, method: str) -> Work:
        parts = ["decoder"] if method == "decode" else ["encoder"]
        return by_layer(network, parts, {nn.Upsample: 4, nn.ZeroPad2d: 1 / 4})

    return Family(
        "VAE",
        lambda network: isinstance(getattr(network, "decoder", None), coders),
        classify,
        work,
        call=call,
        runs_on_proxy=True,
    )


class CachingCall(Call):
    """A block call that takes all layers' frame cache and a cursor. The block's `slots` become inputs and outputs."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], slots: int) -> None:
        x, self._frames, self._cursor = args
        self._own = slice(self._cursor[0], self._cursor[0] + slots)
        super().__init__(module, (x, *self._frames[self._own]), kwargs)

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        (x, *frames), cursor = self.args, [0]
        return self.module(x, frames, cursor, **self.kwargs), frames, cursor[0]

    def finish(self, outcome: Any) -> Any:
        result, self._frames[self._own], steps = outcome
        self._cursor[0] += steps
        return result
