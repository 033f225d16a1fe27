"""Runs Q, K and V as one GEMM on weights that are stacked anew on each call, so that no copy can go stale."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def stacked_linears(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return F.linear(x, torch.cat(weights)).split([len(weight) for weight in weights], -1)
