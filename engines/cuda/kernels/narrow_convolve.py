"""Runs a large-kernel convolution of few channels with four adjacent pixels folded into the channels.

cuDNN's tiles are 64 channels wide, so most of their work on 16 channels is wasted. In channels last the fold is a view,
and the weight becomes a banded matrix over the groups of pixels.
"""

import torch.nn.functional as F
from torch import Tensor

from .launch import cdiv

FOLD = 4


def narrow_convolve(x: Tensor, weight: Tensor) -> Tensor:
    (outputs, _, size, _), width = weight.shape, x.shape[3]
    reach = cdiv(size // 2, FOLD)
    taps, margin = 2 * reach + 1, FOLD * reach - size // 2 + FOLD - 1
    shifted = F.pad(weight, (margin, margin)).unfold(3, FOLD * taps, 1).flip(3).unflatten(4, (taps, FOLD))
    banded = shifted.permute(3, 0, 2, 4, 5, 1).reshape(FOLD * outputs, size, taps, -1)
    rows = x.movedim(1, 3)
    rows = F.pad(rows, (0, 0, 0, -width % FOLD)) if width % FOLD else rows
    groups = rows.contiguous().unflatten(2, (-1, FOLD)).flatten(3)
    result = F.conv2d(groups.movedim(3, 1), banded.movedim(3, 1), padding=(size // 2, reach))
    return result.movedim(1, 3).unflatten(3, (FOLD, outputs)).flatten(2, 3)[:, :, :width].movedim(3, 1)
