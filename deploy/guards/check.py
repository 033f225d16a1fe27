"""Compares an engine's first results for a recording with eager's, before the recording is trusted."""

import math
from collections.abc import Sequence
from operator import is_not
from typing import Any

import torch

from ...engines.base import BoundGraph
from ...graph.fallback import OUR_FAULT, Fallback, Reason
from ...graph.interpret import Interpreter
from ...graph.program import Subgraph
from ...graph.tree import flatten

NOT_FINITE = Reason(
    "torch's own result is not finite, so the engine's cannot be checked",
    summary="The model gives invalid numbers without OneDiff too. Check its file and its precision.",
)

# Ten or more times the rounding noise of a ten-layer transformer, and well below the effect of a wrong operation.
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 8e-2}
_TOLERANCE_OTHERWISE = 1e-3
_TOLERANCE_TF32 = 1e-2
_TOLERANCE_LOSSY = 0.3
_ALLOWED_EPSILONS = 2
_CHUNK = 1 << 23

_norm = torch.linalg.vector_norm


def is_finite(outcome: Any) -> bool:
    floats = [tensor for tensor in flatten(outcome)[1] if tensor.is_floating_point() and tensor.numel()]
    return all(math.isfinite(_norm(tensor, math.inf)) for tensor in floats)


def check(outcome: Any, expected: Any, inputs: Sequence[Any], *, lossy: bool) -> None:
    """Raises `Fallback` unless each tensor of `outcome` is close to the expected one.

    A residual block returns its input plus an update, which may be tiny beside it. So the error is measured against the
    update, after forgiving each element the rounding of the residual sums.
    """
    (found_outline, found), (wanted_outline, wanted) = flatten(outcome), flatten(expected)
    if found_outline != wanted_outline or [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in wanted]:
        raise Fallback("the engine's first result had another shape or type than torch's", summary=OUR_FAULT)
    for ours, theirs in zip(found, wanted, strict=True):
        residuals = [x for x in inputs if isinstance(x, torch.Tensor) and x.shape == theirs.shape]
        chunks = zip(*map(_chunks, (ours, theirs, *residuals)), strict=True)
        error, *updates = _norm(torch.stack([_norms(*chunk) for chunk in chunks]), dim=0).tolist()
        otherwise = _TOLERANCE_TF32 if ours.is_cuda else _TOLERANCE_OTHERWISE
        tolerance = _TOLERANCE_LOSSY if lossy else _TOLERANCE.get(ours.dtype, otherwise)
        if not math.isfinite(error) or error > tolerance * min(updates):
            raise Fallback("the engine's first result did not match torch's", summary=OUR_FAULT)


def _chunks(x: torch.Tensor) -> Sequence[torch.Tensor]:
    """Splits `x` along its longest axis, since fp32 temporaries of a VAE's whole tensors would set the peak of VRAM."""
    return x.chunk(x.numel() // _CHUNK + 1, x.shape.index(max(x.shape))) if x.numel() > _CHUNK else [x]


def _norms(ours: torch.Tensor, theirs: torch.Tensor, *residuals: torch.Tensor) -> torch.Tensor:
    """Returns the norms of the error, of the expected tensor, and of its difference from each of the `residuals`."""
    rounding = _ALLOWED_EPSILONS * torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
    theirs = theirs.float()
    error = (theirs - ours).abs_().sub_(theirs.abs(), alpha=rounding).relu_()
    return torch.stack([_norm(error), _norm(theirs), *(_norm(theirs - x.float()) for x in residuals)])


def check_on_noise(
    subgraph: Subgraph, bound_graph: BoundGraph, activations: list[Any], weights: list[Any], *, lossy: bool
) -> None:
    """Checks a subgraph on noise if an input is constant, since a black hint or all zeros hide most faults."""
    generator = torch.Generator().manual_seed(0)
    noisy = [torch.randn(x.shape, generator=generator).to(x) if _is_flat(x) else x for x in activations]
    if any(map(is_not, noisy, activations)):
        expected = Interpreter(subgraph.graph)([*noisy, *weights])
        if is_finite(expected):
            check(bound_graph(noisy, weights), expected, noisy, lossy=lossy)


def _is_flat(x: Any) -> bool:
    """Returns whether `x` is constant, or for an image, of one colour."""
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 1 and x.element_size() > 1):
        return False
    is_image = x.ndim in (4, 5) and x.numel() > x.shape[1]
    first = x[tuple(slice(None if is_image and axis == 1 else 1) for axis in range(x.ndim))]
    return torch.equal(x, first.expand_as(x))
