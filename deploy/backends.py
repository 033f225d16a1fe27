"""The engines, the choice between them, and their registration as onediff backends."""

import logging
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..engines.base import Engine
from ..engines.cuda.engine import CudaEngine
from ..engines.oneflow.engine import OneFlowEngine
from .block import DeployableBlock
from .context import Context, Policy
from .onediff import register_backend
from .report import Report

log = logging.getLogger("onediff_comfy")

ENGINES: dict[str, Engine] = {"oneflow": OneFlowEngine(), "cuda": CudaEngine()}
"""In the order in which `auto` tries them."""


class NoEngine(RuntimeError):
    """The message says why, and what would mend it."""


def choose(name: str, device: torch.device, dtype: torch.dtype) -> Engine:
    if name != "auto" and name not in ENGINES:
        raise NoEngine(f"there is no engine {name!r}; choose from auto, {', '.join(ENGINES)}")
    refusals = []
    for candidate in ENGINES if name == "auto" else (name,):
        refusal = ENGINES[candidate].refusal(device, dtype)
        if refusal is None:
            return ENGINES[candidate]
        refusals.append(f"the {candidate} engine cannot run: {refusal}")
    raise NoEngine("; ".join(refusals))


class DeployedModule(DeployableBlock):
    """Any torch module as one block. The engine is chosen at each call, since the module may have moved."""

    def __init__(self, module: nn.Module, engine: str) -> None:
        super().__init__(module, Context(ENGINES["cuda"], Policy(), Report(type(module).__name__, engine)))
        self._wanted = engine
        self._said: set[str] = set()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        candidates = chain(self.module.parameters(), args, kwargs.values(), [torch.empty(0)])
        sample = next(value for value in candidates if isinstance(value, torch.Tensor))
        try:
            self.context.engine = choose(self._wanted, sample.device, sample.dtype)
        except NoEngine as reason:
            if self._wanted != "auto":
                raise
            self.report.fall_back(str(reason), self.name)
            result = self.module(*args, **kwargs)
        else:
            self.report.engine = self.context.engine.name
            result = super().forward(*args, **kwargs)
        if self.report.fallbacks.keys() - self._said:
            self._said.update(self.report.fallbacks)
            log.warning("%s", self.report.line())
        return result

    def __getattr__(self, name: str) -> Any:
        """Callers read such things as `config` and `dtype` from the module that they passed in."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


def deploy_module(module: nn.Module, engine: str = "auto") -> DeployedModule:
    if not isinstance(module, nn.Module):
        raise TypeError(f"a torch.nn.Module is needed, not a {type(module).__name__}")
    return DeployedModule(module, engine)


def _backend(engine: str, module: nn.Module, options: Any = None) -> DeployedModule:
    if options:
        raise ValueError(f"the onediff_comfy backends take no options, but were given {options!r}")
    return deploy_module(module, engine)


register_backend("onediff_comfy", partial(_backend, "auto"))
for _name in ENGINES:
    register_backend(f"onediff_comfy_{_name}", partial(_backend, _name))
