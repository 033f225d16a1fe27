"""An engine's first result for a recording must agree with the eager result before it is trusted."""

import math
from typing import Any

import torch

from ...graph.fallback import Fallback
from ...graph.tree import flatten

# Ten or more times the rounding noise of a ten-layer transformer, and well below the effect of a wrong operation.
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 8e-2}
_TOLERANCE_OTHERWISE = 1e-3
_TOLERANCE_TF32 = 1e-2
_TOLERANCE_LOSSY = 0.3


def is_finite(outcome: Any) -> bool:
    floats = [tensor for tensor in flatten(outcome)[1] if tensor.is_floating_point() and tensor.numel()]
    return all(math.isfinite(extreme) for tensor in floats for extreme in torch.aminmax(tensor))


def check(outcome: Any, expected: Any, *, lossy: bool) -> None:
    (found_outline, found), (wanted_outline, wanted) = flatten(outcome), flatten(expected)
    if found_outline != wanted_outline or [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in wanted]:
        raise Fallback("the engine's first result had another shape or type than torch's")
    for ours, theirs in zip(found, wanted, strict=True):
        distance, size = (float(torch.linalg.vector_norm(t, dtype=torch.float32)) for t in _comparable(ours, theirs))
        otherwise = _TOLERANCE_TF32 if ours.is_cuda else _TOLERANCE_OTHERWISE
        tolerance = _TOLERANCE_LOSSY if lossy else _TOLERANCE.get(ours.dtype, otherwise)
        if not math.isfinite(distance) or distance > tolerance * size:
            raise Fallback("the engine's first result did not match torch's")


def _comparable(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The difference and the reference. Half precision stays as it is, because a VAE's tensors are huge."""
    if ours.dtype not in _TOLERANCE:
        ours, theirs = ours.float(), theirs.float()
    return ours - theirs, theirs
