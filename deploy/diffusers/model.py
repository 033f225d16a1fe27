"""One call of a diffusers model: its own code conducts a proxy that is built for that call.

Nothing announces a write to these weights (peft fuses a LoRA through `.data`), so no copy of them is ever kept.
"""

import logging
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..backends import ENGINES, NoEngine, choose
from ..context import Context, Policy
from ..guards.guard import has_own_forward
from ..guards.trust import source_of
from ..layout import stock_layout
from ..proxy import Deployment, Kind, shallow
from ..report import Report
from .parts import CONTROLNETS, role, stranger

log = logging.getLogger("onediff_comfy")

_CHANNELS_LAST, _STOCK_LAYOUT = Policy(stranger, channels_last=True), Policy(stranger)


class DeployedModel:
    def __init__(self, name: str, engine: str) -> None:
        self._wanted = engine
        self._context = Context(ENGINES["cuda"], _CHANNELS_LAST, Report(name, engine))
        self._deployment = Deployment(self._context, partial(_classify, self._context))
        self._said: set[str] = set()

    def take_report(self) -> Report:
        report = self._context.report
        self._context.report = Report(report.model, self._wanted)
        return report

    def run(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        report = self._context.report
        if objection := _objection(model, method) or self._choose_engine(args, kwargs):
            report.engine = report.engine if report.replays else "stock"
            report.fall_back(objection)
            result = getattr(type(model), method)(model, *args, **kwargs)
        else:
            report.engine = self._context.engine.name
            result = self._on_proxy(model, method, args, kwargs)
        if news := (report.fallbacks.keys() | report.notes) - self._said:
            self._said |= news
            log.warning("%s", report.line())
        return result

    def _choose_engine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Goes by the input, since an offloaded model has yet to arrive. Gives the reason if there is no engine."""
        sample = (*args, next((kwargs[name] for name in ("sample", "x", "z") if name in kwargs), None))[0]
        if not isinstance(sample, Tensor):
            return "its first argument is not a tensor"
        try:
            self._context.engine = choose(self._wanted, sample.device, sample.dtype)
        except NoEngine as reason:
            if self._wanted != "auto":
                raise
            return str(reason)
        return None

    def _on_proxy(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._context.policy = _CHANNELS_LAST
        proxy = self._deployment.proxy(model)
        if offloader := _offloader(model):
            vars(proxy)["forward"] = partial(offloader, shallow(model, _old_forward=proxy.forward))
        result = getattr(type(model), method)(proxy, *args, **kwargs)
        # A ControlNet's residuals are added to the UNet's channels-last tensors, so they stay that way.
        return result if isinstance(model, CONTROLNETS) else _laid_out(result)


def _classify(context: Context, path: str, module: nn.Module) -> Kind:
    """Unknown code between the blocks may call `view`, so a call that meets any keeps torch's layouts."""
    found = role(module)
    if found is not Kind.BLOCK and (has_own_forward(module) or stranger(source_of(type(module).forward) or "")):
        context.policy = _STOCK_LAYOUT
    return found


def _objection(model: nn.Module, method: str) -> str | None:
    """Why a proxy cannot stand for `model`: the code is bound to the original, or might keep state on it."""
    if method == "__call__":
        method, state = "forward", vars(model)
        forward = state.get("_old_forward" if _offloader(model) else "forward")
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or not _is_own(forward, model):
            return "it has a torch hook or a replaced forward"
    owner = stranger(source_of(getattr(type(model), method)) or "")
    return owner and f"its {method} runs code from {owner}"


def _is_own(forward: Any, model: nn.Module) -> bool:
    """Removing an offload hook leaves the class's forward on the instance, perhaps bound to the alias."""
    if isinstance(forward, MethodType):
        return forward.__func__ is type(model).forward and vars(forward.__self__) is vars(model)
    return forward is None


def _offloader(model: nn.Module) -> Any:
    """The function with which accelerate wraps a forward. It takes the module, and calls that one's `_old_forward`."""
    forward = vars(model).get("forward")
    return forward.func if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks" else None


def _laid_out(result: Any) -> Any:
    """The result is a tuple or a diffusers output, of a tensor or of the VAE's distribution."""
    if isinstance(result, tuple):
        return tuple(map(_laid_out, result))
    if isinstance(result, dict):
        return type(result)(**{name: _laid_out(value) for name, value in result.items()})
    return stock_layout(result) if isinstance(result, Tensor) else type(result)(stock_layout(result.parameters))
