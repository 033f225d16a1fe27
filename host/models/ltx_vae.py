"""The model family of LTX's VAE, whose layers cache their last frames in a per-thread attribute."""

import threading
from typing import Any

from torch import nn

from ...deploy.call import Call, OnBreak
from ...deploy.model.proxy import Kind
from ...deploy.report import Work
from ...graph.recorder import Recorder
from ...graph.tree import fill, flatten
from .family import Family
from .work import by_layer

_STATE = "temporal_cache_state"


def vae() -> Family:
    from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx
    from comfy.ldm.lightricks.vae.causal_conv3d import CausalConv3d

    blocks = (ltx.ResnetBlock3D, ltx.DepthToSpaceUpsample, ltx.SpaceToDepthDownsample, ltx.PixelNorm, CausalConv3d)
    containers = (ltx.Encoder, ltx.Decoder, ltx.UNetMidBlock3D, nn.ModuleList, nn.SiLU)

    def classify(path: str, module: nn.Module) -> Kind:
        return (
            Kind.BLOCK if isinstance(module, blocks) else Kind.CONTAINER if type(module) in containers else Kind.OTHER
        )

    def work(network: nn.Module, method: str) -> Work:
        resamplers = {ltx.DepthToSpaceUpsample: 4, ltx.SpaceToDepthDownsample: 1 / 4}
        return by_layer(network, ["decoder" if method == "decode" else "encoder"], resamplers)

    return Family(
        "VAE",
        lambda network: isinstance(getattr(network, "decoder", None), ltx.Decoder),
        classify,
        work,
        engines=("cuda",),
        labels=frozenset([_STATE]),
        call=StatefulCall,
        runs_on_proxy=True,
    )


class StatefulCall(Call):
    """A block call that treats this thread's frame cache, in the block and its layers, as an extra input and output."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tables = [vars(part)[_STATE] for part in module.modules() if _STATE in vars(part)]
        super().__init__(module, (*args, self._read()), kwargs)

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        (*args, states), before = self.args, self._read()
        self._write(states)
        try:
            result, (form, frames) = self.module(*args, **self.kwargs), flatten(self._read())
        finally:
            self._write(before)
        return result, fill(form, [each.clone() for each in frames])  # They are views of much larger tensors.

    def finish(self, outcome: Any) -> Any:
        self._write(outcome[1])
        return outcome[0]

    def _read(self) -> list[list[Any]]:
        thread = threading.get_ident()
        return [[table[thread]] if thread in table else [] for table in self._tables]

    def _write(self, states: list[list[Any]]) -> None:
        thread = threading.get_ident()
        for table, state in zip(self._tables, states, strict=True):
            table.pop(thread, None)
            table.update((thread, value) for value in state)
