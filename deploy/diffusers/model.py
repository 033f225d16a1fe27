"""Runs a Stable Diffusion model's own forward on a proxy that is built for each call.

Outside ComfyUI there is no weight version, so no weight copies are kept.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...graph.fallback import Reason
from ..backends import Standalone
from ..context import Context, Policy
from ..guards.guard import check_gradients
from ..layout import stock_layout
from ..model.proxy import Deployment, Kind, shallow
from .parts import CONTROLNETS, LORA_SCALES, classify, trust

_STOCK_LAYOUT = Policy(trust, may_restart=True, weight_dicts=LORA_SCALES)
_CHANNELS_LAST = replace(_STOCK_LAYOUT, channels_last=True)


class DeployedModel(Standalone):
    def __init__(self, name: str, engine: str) -> None:
        super().__init__(name, engine, _CHANNELS_LAST)
        self._deployment = Deployment(self.context, partial(_classify, self.context))

    def run(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The input decides the engine, because an offloaded model is not on its device yet.
        sample = (*args, next((kwargs[name] for name in ("sample", "x", "z") if name in kwargs), None))[0]
        stock = partial(getattr(type(model), method), model, *args, **kwargs)
        reason = _check(model, method) or check_gradients(model, (args, kwargs))
        return self.call(sample, partial(self._on_proxy, model, method, args, kwargs), stock, reason)

    def _on_proxy(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.context.policy = _CHANNELS_LAST
        proxy = self._deployment.proxy(model)
        if offloader := _offloader(model):
            vars(proxy)["forward"] = partial(offloader, shallow(model, _old_forward=proxy.forward))
        result = getattr(type(model), method)(proxy, *args, **kwargs)
        # A ControlNet's residuals are added to the UNet's channels-last tensors, so they stay that way.
        return result if isinstance(model, CONTROLNETS) else _laid_out(result)


def _classify(context: Context, path: str, module: nn.Module) -> Kind:
    """Classifies `module`, and turns channels last off for this call if untrusted code, which may `view`, would run."""
    kind = classify(module)
    if kind is not Kind.BLOCK and trust.check_container(module):
        context.policy = _STOCK_LAYOUT
    return kind


def _check(model: nn.Module, method: str) -> Reason | None:
    if method != "__call__":
        return trust.check_function(getattr(type(model), method), f"its {method}")
    hooks = trust.check_hooks([model], "_old_forward" if _offloader(model) else "forward")
    return hooks or trust.check_function(type(model).forward, "its forward")


def _offloader(model: nn.Module) -> Any:
    """Returns accelerate's wrapper of the forward, or None. It takes a module, and calls its `_old_forward`."""
    forward = vars(model).get("forward")
    return forward.func if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks" else None


def _laid_out(result: Any) -> Any:
    """Restores stock's layout in a tuple or a diffusers output, which holds tensors or the VAE's distribution."""
    if isinstance(result, tuple):
        return tuple(map(_laid_out, result))
    if isinstance(result, dict):
        return type(result)(**{name: _laid_out(value) for name, value in result.items()})
    return stock_layout(result) if isinstance(result, Tensor) else type(result)(stock_layout(result.parameters))
