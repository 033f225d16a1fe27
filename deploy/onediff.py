"""Imports onediff's `DeployableModule` and backend registry, if it is installed. The nodes work without it."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    DeployableModule = nn.Module
    registry: Any
else:
    try:
        from onediff.infer_compiler import DeployableModule
        from onediff.infer_compiler.backends import registry
    except Exception:  # It is absent, or an old version that the user has kept does not import.
        logging.getLogger("onediff_comfy").debug("onediff is not used", exc_info=True)
        DeployableModule, registry = nn.Module, None


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    # A second copy of the pack, such as a wheel beside a checkout, finds the name taken.
    if registry and name not in registry._BACKENDS:
        registry.register_backend(name)(backend)
