"""Detects torch.compile, whose modules are left alone. Dynamo would trace our code and hand it fake tensors."""

import torch
from torch import nn

from ...graph.fallback import Reason

COMPILED = Reason(
    "another node compiles it with torch.compile",
    "remove one of the two",
    summary="A compile node has taken this model or a part of it. Bypass that node to use OneDiff instead.",
)


def is_compiled(module: object) -> bool:
    return isinstance(module, nn.Module) and "_orig_mod" in module._modules


def is_under_compile() -> bool:
    """Returns whether Dynamo is tracing the caller, or has skipped its frame on the way to others."""
    return torch.compiler.is_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
