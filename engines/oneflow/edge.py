"""Converts between torch and OneFlow tensors through DLPack, on the same device. No other module mixes the two."""

from typing import Any

import torch

_SHARED = ("float16", "bfloat16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")


def transfer_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a tensor is passed to OneFlow, which has no fp8. bfloat16 holds fp8 values exactly."""
    return torch.bfloat16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def flow_dtype(flow: Any, dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    if name not in _SHARED:
        raise NotImplementedError(f"the type {name}")
    return getattr(flow, name)


def to_flow(flow: Any, tensor: torch.Tensor) -> Any:
    """Converts `tensor` to OneFlow, without a copy if possible. It must not change until OneFlow has read it."""
    if tensor.dtype == torch.bool:
        return to_flow(flow, tensor.to(torch.uint8)).to(flow.bool)
    dense = tensor.detach().to(transfer_dtype(tensor.dtype)).contiguous()
    wait_for_torch(dense.device)
    return flow.from_dlpack(torch.to_dlpack(dense))


def to_torch(flow: Any, tensor: Any) -> torch.Tensor:
    """Copies a OneFlow tensor into torch's memory, where it can outlive OneFlow and be freed on any thread."""
    if tensor.dtype == flow.bool:
        return to_torch(flow, tensor.to(flow.uint8)).bool()
    shared = torch.from_dlpack(flow.to_dlpack(tensor))
    if tensor.is_cuda:
        flow.cuda.synchronize(tensor.device.index)
    copy = shared.clone(memory_format=torch.contiguous_format)
    wait_for_torch(copy.device)
    return copy


def wait_for_torch(device: torch.device) -> None:
    """Synchronises torch's current stream, because OneFlow's streams do not wait for it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def wait_for_flow(flow: Any) -> None:
    flow._oneflow_internal.eager.Sync()
