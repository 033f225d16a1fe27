"""The torch operations that may go into a graph.

Each depends only on its arguments, draws no random numbers, reads no tensor values on the CPU, and returns a shape that
does not depend on values. An operation with a OneFlow converter also qualifies.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from . import kitchen
from .ops import is_registered
from .sources import vouch_for

_NAMES = """
    add sub mul div true_divide neg pow abs exp log sqrt rsqrt square reciprocal sin cos tanh erf clamp clip lerp
    floor ceil sign outer norm linspace __invert__ __and__ __or__ prelu avg_pool3d conv_transpose3d empty_like new_empty
    minimum maximum where masked_fill eq ne lt le gt ge tril triu addcmul nan_to_num
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __rdiv__ __neg__ __pow__ __rpow__
    __matmul__ __getitem__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    sum mean var std var_mean amax amin cumsum softmax log_softmax
    linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention embedding
    conv1d conv2d conv3d cudnn_convolution conv_transpose1d conv_transpose2d avg_pool2d max_pool2d adaptive_avg_pool2d
    interpolate pad pixel_shuffle pixel_unshuffle group_norm layer_norm batch_norm rms_norm normalize
    silu gelu relu leaky_relu elu mish sigmoid softplus hardswish hardtanh glu
    view reshape flatten unflatten permute transpose t movedim squeeze unsqueeze expand expand_as view_as
    repeat tile repeat_interleave chunk split split_with_sizes unbind narrow flip roll cat concat concatenate stack
    contiguous clone detach to type type_as float half bfloat16 double bool
    adaptive_max_pool2d unfold fold grid_sample index_select gather meshgrid log2
    arange zeros ones full empty zeros_like ones_like full_like new_zeros new_ones
""".split()

_PURE = {getattr(space, name) for space in (torch, torch.Tensor, F) for name in _NAMES if hasattr(space, name)}
# Unlike their namesakes in torch.nn.functional, these take positional flags that write in place.
_PURE -= {torch.batch_norm, torch.embedding}


def register_pure(*functions: Callable[..., Any]) -> None:
    """Declares that each function depends only on its arguments, mutates nothing and reads no values on the CPU.

    A torch operation then goes into the `cuda` engine's graphs. A Python function is recorded like ComfyUI's own code.
    """
    if not functions or not all(map(callable, functions)):
        raise TypeError("register_pure takes one or more callables, as in register_pure(torch.hypot)")
    _PURE.update(functions)
    for function in functions:
        if isinstance(function, FunctionType):
            vouch_for(function.__code__)


def is_pure(function: Callable[..., Any]) -> bool:
    return function in _PURE or is_registered(function) or kitchen.is_operation(function)
