"""The one place where torch and OneFlow tensors meet. They cross by DLPack, on their own device."""

from typing import Any

import torch

_SHARED = ("float16", "bfloat16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor enters. OneFlow has no 8-bit floats; bfloat16 holds each of their values exactly."""
    return torch.bfloat16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def flow_dtype(flow: Any, dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    if name not in _SHARED:
        raise NotImplementedError(f"the type {name}")
    return getattr(flow, name)


def to_flow(flow: Any, tensor: torch.Tensor) -> Any:
    """Shares memory where it can, so `tensor` must not change until OneFlow has read it."""
    if tensor.dtype == torch.bool:
        return to_flow(flow, tensor.to(torch.uint8)).to(flow.bool)
    dense = tensor.detach().to(carrier(tensor.dtype)).contiguous()
    wait_for_torch(dense.device)
    return flow.from_dlpack(torch.to_dlpack(dense))


def to_torch(flow: Any, tensor: Any) -> torch.Tensor:
    """A copy in torch's own memory, which can outlive OneFlow and be freed from any thread."""
    if tensor.dtype == flow.bool:
        return to_torch(flow, tensor.to(flow.uint8)).bool()
    shared = torch.from_dlpack(flow.to_dlpack(tensor))
    if tensor.is_cuda:
        flow.cuda.synchronize(tensor.device.index)
    copy = shared.clone(memory_format=torch.contiguous_format)
    wait_for_torch(copy.device)
    return copy


def wait_for_torch(device: torch.device) -> None:
    """OneFlow works on streams of its own, which know nothing of torch's."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def wait_for_flow(flow: Any) -> None:
    flow._oneflow_internal.eager.Sync()
