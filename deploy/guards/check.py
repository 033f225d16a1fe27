"""An engine's first result for a recording must agree with the eager result before it is trusted."""

import math
from operator import is_not
from typing import Any

import torch

from ...engines.base import Runner
from ...graph.fallback import Fallback, Reason
from ...graph.interpret import Interpreter
from ...graph.program import Piece
from ...graph.tree import flatten

NOT_FINITE = Reason("torch's own result is not finite, so the engine's cannot be checked")

# Ten or more times the rounding noise of a ten-layer transformer, and well below the effect of a wrong operation.
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 8e-2}
_TOLERANCE_OTHERWISE = 1e-3
_TOLERANCE_TF32 = 1e-2
_TOLERANCE_LOSSY = 0.3


def is_finite(outcome: Any) -> bool:
    floats = [tensor for tensor in flatten(outcome)[1] if tensor.is_floating_point() and tensor.numel()]
    return all(math.isfinite(torch.linalg.vector_norm(tensor, math.inf)) for tensor in floats)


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


def check_on_noise(piece: Piece, runner: Runner, activations: list[Any], weights: list[Any], *, lossy: bool) -> None:
    """A black hint or an all-zero input hides most faults, so a piece that is given one is also checked on noise."""
    generator = torch.Generator().manual_seed(0)
    noisy = [torch.randn(x.shape, generator=generator).to(x) if _is_flat(x) else x for x in activations]
    if any(map(is_not, noisy, activations)):
        expected = Interpreter(piece.graph)([*noisy, *weights])
        if is_finite(expected):
            check(runner(noisy, weights), expected, lossy=lossy)


def _is_flat(x: Any) -> bool:
    """Whether `x` has one value, or for an image one colour."""
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 1 and x.element_size() > 1):
        return False
    is_image = x.ndim in (4, 5) and x.numel() > x.shape[1]
    first = x[tuple(slice(None if is_image and axis == 1 else 1) for axis in range(x.ndim))]
    return torch.equal(x, first.expand_as(x))


def _comparable(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The difference and the reference. Half precision stays as it is, because a VAE's tensors are huge."""
    if ours.dtype not in _TOLERANCE:
        ours, theirs = ours.float(), theirs.float()
    return ours - theirs, theirs
