"""The engines, the choice between them, and their registration as onediff backends."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..engines.base import Engine
from ..engines.cuda.engine import CudaEngine
from ..engines.oneflow.engine import OneFlowEngine
from ..graph.fallback import Fallback, Reason
from .context import Context, Policy
from .cycle.block import DeployableBlock
from .guards.guard import check_gradients
from .model.compiled import is_under_compile
from .model.turns import turn
from .onediff import DeployableModule, register_backend
from .report import Report

log = logging.getLogger("onediff_comfy")

ENGINES: dict[str, Engine] = {"oneflow": OneFlowEngine(), "cuda": CudaEngine()}
"""The engines by name, in the order in which `auto` tries them."""
_ONLY_MEASURED_ON = {"oneflow": "cpu"}
"""The only device type on which `auto` picks each of these engines. Elsewhere the user has to name it."""


class NoEngine(RuntimeError):
    """An engine that was asked for by name does not exist or cannot run."""


def candidates(name: str) -> list[str]:
    if name != "auto" and name not in ENGINES:
        raise NoEngine(f"there is no engine {name!r}; choose from auto, {', '.join(ENGINES)}")
    return list(ENGINES) if name == "auto" else [name]


def choose(name: str, device: torch.device, dtype: torch.dtype) -> Engine:
    """Returns the engine to use for this device and dtype.

    Raises `NoEngine` if a named engine does not support them, and `Fallback` if stock code has to run.
    """
    causes, summary = [], ""
    for candidate in candidates(name):
        if name == "auto" and _ONLY_MEASURED_ON.get(candidate, device.type) != device.type:
            continue
        if (reason := ENGINES[candidate].why_unavailable(device, dtype)) is None:
            ENGINES[candidate].require(device)
            return ENGINES[candidate]
        causes.append(f"the {candidate} engine cannot run: {reason}")
        summary = getattr(reason, "summary", "")
    if name == "auto":
        raise Fallback("; ".join(causes), summary=summary)
    raise NoEngine(f"{causes[0]}; set engine to auto")


class Standalone:
    """Runs a model outside ComfyUI, and logs its fallbacks as warnings.

    The engine is chosen at each call, since the model may have moved.
    """

    def __init__(self, name: str, engine: str, policy: Policy) -> None:
        self.context, self._wanted = Context(ENGINES["cuda"], policy, Report(name, engine)), engine
        self._logged: set[object] = set()

    def take_report(self) -> Report:
        report, self.context.report = self.context.report, Report(self.context.report.model, self._wanted)
        return report

    def call(self, sample: Any, deployed: Callable[[], Any], stock: Callable[[], Any], reason: Reason | None) -> Any:
        """Calls `deployed`, or `stock` if a `reason` is given or no engine supports tensors like `sample`."""
        if is_under_compile():
            return stock()
        report = self.context.report
        with ExitStack() as stack:
            try:
                if reason or not isinstance(sample, torch.Tensor):
                    raise Fallback(reason or "its first argument is not a tensor")
                stack.enter_context(turn(sample.device))
                self.context.engine = choose(self._wanted, sample.device, sample.dtype)
                report.engine, function = self.context.engine.name, deployed
            except Fallback as fallback:
                report.fall_back(fallback.reason)
                report.engine, function = report.engine if report.replays else "stock", stock
            result = function()
        if news := {*report.reasons, *report.notes} - self._logged:
            self._logged |= news
            log.warning("%s", report.line())
        return result


class DeployedModule(DeployableModule):
    """Wraps any torch module and runs it as one block."""

    def __init__(self, module: nn.Module, engine: str) -> None:
        super().__init__()
        self.module, self._standalone = module, Standalone(type(module).__name__, engine, Policy())
        self._block = DeployableBlock(module, self._standalone.context)

    @property
    def report(self) -> Report:
        return self._block.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = chain(self.module.parameters(), args, kwargs.values(), [torch.empty(0)])
        sample = next(value for value in values if isinstance(value, torch.Tensor))
        deployed, stock = (partial(function, *args, **kwargs) for function in (self._block, self.module))
        return self._standalone.call(sample, deployed, stock, check_gradients(self.module, (args, kwargs)))

    def __getattr__(self, name: str) -> Any:
        """Forwards to the wrapped module, because callers read attributes such as `config` and `dtype`."""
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
