"""The feed-forward's first product with GEGLU in its epilogue, so the doubled width never reaches memory.

Only Hopper's tensor copy engine keeps a Triton product level with cuBLAS. Other cards use cuBLAS and `geglu`.
"""

import functools

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .geglu import geglu, gelu
from .launch import HALF, cdiv, kernel

_ROWS, _COLUMNS, _DEPTH, _BAND = 128, 64, 64, 16


@kernel("rows")
def _linear_geglu(
    x, weight, bias, out, rows, width, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    # Tiles are walked in bands of rows, so that a band's inputs stay in the L2 cache.
    per_band = BAND * (width // COLUMNS)
    first = tl.program_id(0) // per_band * BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    top = (first + tl.program_id(0) % per_band % height) * ROWS
    left = tl.program_id(0) % per_band // height * COLUMNS

    both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for k in range(0, depth, DEPTH):
        both = tl.dot(x.load([top, k]), weight.load([0, left, k]).reshape(2 * COLUMNS, DEPTH).T, both)
    value, gate = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    column = left + tl.arange(0, COLUMNS)
    value += tl.load(bias + column).to(tl.float32)[None, :]
    gate += tl.load(bias + width + column).to(tl.float32)[None, :]
    out.store([top, left], (value * gelu(gate)).to(out.dtype))


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    width, depth = weight.shape[0] // 2, weight.shape[1]
    x, weight = x.contiguous(), weight.contiguous()
    aligned = width % _COLUMNS == 0 and depth % 16 == 0 and x.data_ptr() % 16 == 0 and weight.data_ptr() % 16 == 0
    if not (aligned and x.dtype in HALF and is_hopper(x.device)):
        return geglu(F.linear(x, weight, bias))
    rows = x.numel() // depth
    out = x.new_empty((*x.shape[:-1], width))
    _linear_geglu(
        (cdiv(rows, _ROWS) * (width // _COLUMNS), 1, 1),
        TensorDescriptor(x, [rows, depth], [depth, 1], [_ROWS, _DEPTH]),
        TensorDescriptor(weight, [2, width, depth], [width * depth, depth, 1], [2, _COLUMNS, _DEPTH]),
        bias.contiguous(),
        TensorDescriptor(out, [rows, width], [width, 1], [_ROWS, _COLUMNS]),
        rows, width, depth,
        ROWS=_ROWS, COLUMNS=_COLUMNS, DEPTH=_DEPTH, BAND=_BAND, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
