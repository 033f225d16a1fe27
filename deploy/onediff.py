"""The two things that we take from onediff. The nodes work without it."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

_INSTALLED = importlib.util.find_spec("onediff") is not None

if _INSTALLED and not TYPE_CHECKING:
    from onediff.infer_compiler import DeployableModule
else:
    DeployableModule = nn.Module


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    if _INSTALLED:
        from onediff.infer_compiler.backends import registry

        # A second copy of the pack, such as a wheel beside a checkout, finds the name taken.
        if name not in registry._BACKENDS:
            registry.register_backend(name)(backend)
