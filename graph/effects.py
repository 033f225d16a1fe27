"""Classifies a torch call's side effects: none, an in-place write, or something that cannot be replayed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

READ_SIZES = frozenset("shape size numel nelement __len__ stride is_contiguous".split())
MAY_COPY = frozenset("contiguous reshape flatten".split())
"""Operations that return a view at some sizes and a copy at others."""

# A recording's key determines all metadata but the sizes, so those queries are recorded as constants.
_METADATA = READ_SIZES | frozenset(
    "ndim dim dtype device layout is_floating_point is_complex is_cuda is_cpu is_meta is_nested is_sparse "
    "requires_grad element_size itemsize".split()
)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or repr(function)
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def changes_nothing(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function is torch.Tensor.type:
        return len(args) == 1 and not kwargs
    if function in (F.dropout, F.dropout2d):
        return not kwargs["training"] or kwargs["p"] == 0
    return name_of(function) in _METADATA and getattr(function, "__name__", "") != "__set__"


def out_of_place(function: Any, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """Returns the functional form of a call that mutates its first argument, or None for any other call."""
    if kwargs.get("inplace"):
        return function, {**kwargs, "inplace": False}
    name = name_of(function)
    if name.endswith("_") and not name.endswith("__") and function is getattr(torch.Tensor, name, None):
        pure: Any = getattr(torch.Tensor, name[:-1], function)
        return pure, kwargs
    library, _, _ = getattr(function, "_qualified_op_name", "").partition("::")
    if library and name.endswith("_"):
        return getattr(getattr(torch.ops, library), name[:-1], function), kwargs
    return None


def count_of_targets(function: Any) -> int:
    """Returns how many leading arguments an in-place operation mutates."""
    arguments = function.default._schema.arguments if hasattr(function, "_qualified_op_name") else ()
    return sum(bool(each.alias_info and each.alias_info.is_write) for each in arguments) or 1


def as_assignment(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Returns (index, values) if the call amounts to `args[0][index] = values`, and otherwise None."""
    if function is torch.Tensor.__setitem__:
        return args[1], args[2]
    if function in (torch.Tensor.copy_, torch.Tensor.fill_, torch.Tensor.zero_) and len(args) <= 2 and not kwargs:
        return ..., (*args, 0)[1]
    return None


def is_unrepeatable(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the arguments make an otherwise pure operation random, stateful or data-dependent."""
    if kwargs.get("out") is not None:
        return True
    if function is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if function is F.batch_norm:
        return bool(kwargs["training"])
    if function is F.embedding:
        return kwargs["max_norm"] is not None
    if function is torch.Tensor.__getitem__:
        return not all(map(_is_a_gather, advanced_indices(args[1])))
    if function is torch.where:
        return len(args) + len(kwargs) == 1
    if name_of(function) in _TAKE_NUMBERS:
        return any(isinstance(item, torch.Tensor) and item.ndim == 0 for item in _leaves((*args, *kwargs.values())))
    return name_of(function) == "repeat_interleave" and isinstance((*args[1:], kwargs.get("repeats"))[0], torch.Tensor)


def on_device(device: torch.device, args: Any, kwargs: Any, *, is_factory: bool) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments with which a call that ran on the CPU runs on `device` instead.

    A block may build a mask from scratch on the CPU and then upload it. A replay builds it where it is needed.
    """
    args = tuple(device if isinstance(each, torch.device) or each == "cpu" else each for each in args)
    return args, {**kwargs, "device": device} if is_factory or "device" in kwargs else kwargs


def advanced_indices(index: Any) -> list[Any]:
    """Returns the tensors and lists in an index, which make its result a copy."""
    return [
        each for each in (index if isinstance(index, tuple) else (index,)) if isinstance(each, (torch.Tensor, list))
    ]


def _is_a_gather(index: Any) -> bool:
    """Returns whether `index` is a non-scalar integer tensor, the only advanced index that can be replayed.

    A mask's values decide the result's shape, a scalar is read on the CPU, and a list is uploaded.
    """
    return isinstance(index, torch.Tensor) and index.ndim > 0 and index.dtype in (torch.int32, torch.int64)


# These accept a tensor with no dimensions where a number is expected, and read it on the CPU.
_TAKE_NUMBERS = frozenset(
    "arange linspace full zeros ones view reshape expand repeat narrow split split_with_sizes chunk interpolate".split()
)


def _leaves(items: Any) -> list[Any]:
    return [leaf for item in items for leaf in (_leaves(item) if isinstance(item, (tuple, list)) else [item])]
