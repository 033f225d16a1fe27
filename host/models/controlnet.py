"""Accelerates a ControlNet by hooking its network. ComfyUI's copies of the ControlNet keep the hook.

Strength, time range, chaining and merging stay with ComfyUI.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.call import Call
from ...deploy.model import full_graph
from ...deploy.model.memo import Memo
from ...deploy.model.proxy import Deployment, proxy_of
from ...deploy.subclass import subclass
from ...graph.fallback import Fallback
from ...graph.tree import tensors_in
from ..accelerator import Accelerator, or_stock
from ..admission import Pacing, Request
from ..patches.slots import trust
from ..settings import Settings
from ..stack import in_one_chunk
from ..vram import budget
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_version
from . import discover, sd_unet
from .family import FOREIGN_KIND, ControlFamily
from .hooked import Hook, hooked

_hints: weakref.WeakKeyDictionary[Deployment, Memo] = weakref.WeakKeyDictionary()


@or_stock("ControlNet")
def accelerate(control_net: Any, settings: Settings) -> Any:
    entry = hook(control_net, settings)
    if isinstance(control_net, sd_unet.controlnet().built_from_denoiser):
        return _hooked_control_lora(control_net, entry)
    clone = control_net.copy()
    clone.control_model = hooked(control_net.control_model, entry)
    return clone


def hook(control_net: Any, settings: Settings) -> Hook:
    import comfy.model_management as manager

    family = sd_unet.controlnet()
    if isinstance(control_net, family.built_from_denoiser):
        accelerator = Accelerator(family, settings, manager.get_torch_device(), manager.unet_dtype())
        return Hook(["__call__"], Forward(accelerator, family, dynamic=False))
    if isinstance(control_net, family.runs_once):
        raise Fallback(
            "a T2I adapter runs once per picture, so there is nothing to gain",
            summary="A T2I adapter runs only once for each picture, so there is nothing to gain.",
        )
    if not isinstance(root := getattr(control_net, "control_model", None), nn.Module):
        raise Fallback("it is not one of ComfyUI's own kinds of ControlNet", summary=FOREIGN_KIND)
    record = family if family.recognises(root) else None
    dtype: Any = control_net.manual_cast_dtype or root.dtype
    accelerator = Accelerator(
        record or discover.family_of(root, "ControlNet", runs_every_step=True), settings, control_net.load_device, dtype
    )
    return Hook(["__call__"], Forward(accelerator, record, is_dynamic(control_net.control_model_wrapped)))


def _hooked_control_lora(source: Any, entry: Hook) -> Any:
    """Hooks a Control-LoRA, which rebuilds its network before every run and whose `copy` returns the stock class."""
    stock = type(source)

    def pre_run(self: Any, *args: Any, **kwargs: Any) -> None:
        stock.pre_run(self, *args, **kwargs)
        self.control_model = hooked(self.control_model, entry)

    def copy(self: Any) -> Any:
        clone = stock.copy(self)
        clone.__class__ = kind
        return clone

    kind = subclass(stock, {"pre_run": pre_run, "copy": copy})
    return copy(source)


class Forward:
    def __init__(self, accelerator: Accelerator, family: ControlFamily | None, dynamic: bool) -> None:
        self._accelerator, self._family, self._dynamic = accelerator, family, dynamic

    @in_one_chunk
    def __call__(self, root: nn.Module, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stock = partial(call, *args, **kwargs)
        family = self._family
        try:
            arguments = family.bind(args, kwargs) if family else {"x": tensors_in((args, kwargs))[0]}
        except Fallback as fallback:
            self._accelerator.fall_back(fallback.reason)
            return stock()
        request = Request(
            root,
            arguments["x"],
            weight_version(root),
            self._dynamic,
            partial(budget.sampling_activations, arguments["x"], self._dynamic),
            pacing=Pacing(),
            proxy_method=root.forward if family else None,
            untrusted=trust().check_hooks([root]) or trust().check_function(call, "the ControlNet"),
        )
        with self._accelerator.running(request) as deployment:
            return self._deployed(family, root, arguments, deployment) if family and deployment else stock()

    def _deployed(
        self, family: ControlFamily, root: nn.Module, arguments: dict[str, Any], deployment: Deployment
    ) -> Any:
        """Runs the forward on a proxy. The hint is embedded first, so a full graph takes the cached result as input."""
        name, hint = family.hint_block, arguments["hint"]
        block = deployment.block(name, root.get_submodule(name))
        embed = partial(_hints.setdefault(deployment, Memo()), block) if family.ignores_step(block.module) else None
        single = embed and isinstance(hint, Tensor) and hint.ndim == 4 and "control_type" not in arguments
        embedded = embed(hint, None) if embed and single else None

        def embedding(given: Tensor, *_: Any) -> Any:
            return embedded if embedded is not None and given is hint else embed and embed(given, None)

        def forward(proxy: Any) -> Any:
            if embed:
                proxy._modules[name] = proxy_of(proxy._modules[name], embedding)
            return proxy.forward(**arguments)

        call = None
        if self._accelerator.engine.full_graphs:
            with suppress(Fallback):
                call = ControlNetCall(root, forward, (arguments, embedded))
        return full_graph.run(deployment, call) if call else forward(deployment.proxy(root))


class ControlNetCall(Call):
    def __init__(self, root: nn.Module, forward: Callable[[nn.Module], Any], inputs: tuple[Any, ...]) -> None:
        super().__init__(root, inputs, {})
        self._forward = forward

    def run(self, on_break: Any, recorder: Any) -> Any:
        return self._forward(self.module)
