"""A Triton kernel that is launched as other libraries launch theirs, with tensors for arguments."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scale(x, out, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * factor, at < count)


def scaled(x, factor):
    out = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), factor, BLOCK=1024)
    return out
