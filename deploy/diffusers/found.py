"""Runs a diffusers model whose blocks are found by structure. The model runs as it is, with its blocks redirected."""

from functools import partial
from typing import Any

from torch import nn

from ...graph.fallback import Reason
from ...graph.tree import tensors_in
from ..backends import Standalone
from ..context import Policy
from ..cycle.block import block_redirector
from ..guards.guard import check_gradients
from ..model.discover import has_code_and_layers
from .parts import LORA_SCALES, trust

_NOT_ONEFLOW = Reason("the oneflow engine runs only Stable Diffusion's own models")


class FoundModel(Standalone):
    def __init__(self, name: str, engine: str, blocks: set[type], *, is_repeated: bool) -> None:
        policy = Policy(
            trust,
            is_block=lambda path, module: type(module) in blocks,
            is_part=has_code_and_layers,
            may_restart=True,
            is_repeated=is_repeated,
            weight_dicts=LORA_SCALES,
        )
        super().__init__(name, engine, policy)
        self._redirector = block_redirector(self.context, with_parts=False)

    def run(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock = partial(getattr(type(model), method), model, *args, **kwargs)

        def redirected() -> Any:
            if self.context.engine.name != "cuda":
                self.context.report.fall_back(_NOT_ONEFLOW)
                self.context.report.engine = "stock"
                return stock()
            with self._redirector.replaying_under(model, ""):
                return stock()

        sample = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()), None)
        return self.call(sample, redirected, stock, check_gradients(model, (args, kwargs)))
