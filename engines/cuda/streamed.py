"""Routes a called linear layer, whose weights ComfyUI streams, to the autotuned GEMM.

The layer's own code uploads, casts and patches its weight. Only its last call, `F.linear`, is replaced.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...graph.tape import call_layer
from ...graph.tree import Constant
from . import fused
from .dispatch import Function
from .kernels.launch import HALF
from .tunables import CLASSES, ShapeClass

_PLAIN = (Tensor, nn.Parameter)


class TunedLinears(TorchFunctionMode):
    def __init__(self, wins: Callable[[ShapeClass], bool], gemm: Function) -> None:
        super().__init__()
        self._wins, self._gemm = wins, gemm

    def call_layer(self, layer: nn.Module, form: Constant, *tensors: Tensor) -> list[Tensor]:
        """Calls a layer, under this mode only if our GEMM is faster, because the mode slows every torch call.

        A quantised layer has its own GEMM, and never enters the mode.
        """
        weight = layer._parameters.get("weight")
        is_plain = isinstance(layer, nn.Linear) and type(weight) in _PLAIN and tensors[0].dtype in HALF
        with self if is_plain and self._wins(CLASSES[fused.two_level_linear](tensors[0], weight)) else nullcontext():
            return call_layer(layer, form, *tensors)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and args[1].ndim == 2:
            x, tensors = args[0], [each for each in args if each is not None]
            if x.dtype in HALF and all(
                type(t) in _PLAIN and (t.dtype, t.device) == (x.dtype, x.device) for t in tensors
            ):
                return self._gemm(*args, None)
        return function(*args, **(kwargs or {}))
