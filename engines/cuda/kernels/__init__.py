"""One kernel a file. Importing this package imports Triton."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import fused


def load(file: str, name: str = "") -> Callable[..., Any]:
    """A file that this Triton cannot import costs only its own kernels, which raise that error when called."""
    try:
        return getattr(import_module(f".{file}", __name__), name or file)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"

    def unavailable(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(cause)

    return unavailable


KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    fused.activate: load("activate"),
    fused.join_heads: load("join_heads"),
    fused.modulate: load("modulate"),
    fused.add_bias: load("add_bias"),
    fused.convolve: load("convolve"),
    fused.convolve_frames: load("convolve_frames"),
    fused.geglu: load("geglu"),
    fused.grouped_linear: load("grouped_linear"),
    fused.linear_geglu: load("linear_geglu"),
    fused.linear_fp8: load("linear_fp8"),
    fused.linear_geglu_fp8: load("linear_geglu", "linear_geglu_fp8"),
    fused.norm_rows_fp8: load("norm_rows"),
    fused.quantize: load("quantize"),
    fused.norm_channels: load("norm_channels"),
    fused.norm_groups: load("norm_groups"),
    fused.norm_rows: load("norm_rows"),
    fused.attention: load("attention"),
    fused.upsample_convolve: load("upsample_convolve"),
}
