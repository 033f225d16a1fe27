"""The seam into a ControlNet: a stand-in for its network, which ComfyUI's copies of the ControlNet carry along.

Strength, time range, chaining and merging stay with ComfyUI.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy import full_graph
from ...deploy.call import keyed
from ...deploy.guards.guard import has_own_forward
from ...deploy.memo import Memo
from ...deploy.proxy import proxy_of
from ...graph.tree import Unrecordable
from .. import memory
from ..accelerator import Accelerator
from ..seams import StaysStock, engine_for, or_stock
from ..settings import Settings
from ..weights import residency
from ..weights.version import weight_versions
from .family import HINT, diffusion_cast

_ROOM_WITH_ITS_UNET = 4  # SDXL's ControlNet is half as large as the UNet, which wants twice its own size.


@or_stock("ControlNet")
def accelerate(control_net: Any, settings: Settings) -> Any:
    import comfy.model_management as manager
    from comfy.cldm.cldm import ControlNet as Network
    from comfy.controlnet import ControlLora, T2IAdapter

    def accelerator(device: Any, dtype: Any) -> Accelerator:
        return Accelerator("ControlNet", settings, engine_for(settings, device, dtype), diffusion_cast())

    if isinstance(control_net, ControlLora):
        return _copy_control_lora(control_net, accelerator(manager.get_torch_device(), manager.unet_dtype()))
    if isinstance(control_net, T2IAdapter):
        raise StaysStock("a T2I adapter runs once per picture, so there is nothing to gain")
    if not isinstance(getattr(control_net, "control_model", None), Network):
        raise StaysStock("it is not a ControlNet for one of Stable Diffusion's UNets")
    if control_net.control_model._modules is not control_net.control_model_wrapped.model._modules:
        raise StaysStock("another node replaced its network")
    ours = accelerator(control_net.load_device, control_net.manual_cast_dtype or control_net.control_model.dtype)
    patcher = residency.copied(control_net.control_model_wrapped, _ROOM_WITH_ITS_UNET)
    clone = control_net.copy()
    clone.control_model_wrapped = patcher
    clone.control_model = proxy_of(patcher.model, Forward(ours, patcher.model, owns_weights=True))
    return clone


def _copy_control_lora(source: Any, accelerator: Accelerator) -> Any:
    """A Control-LoRA builds its network from the UNet's weights before every run. Its copies keep nothing of ours."""
    clone = type(source).copy(source)

    def pre_run(*args: Any, **kwargs: Any) -> None:
        type(clone).pre_run(clone, *args, **kwargs)
        clone.control_model = proxy_of(
            clone.control_model, Forward(accelerator, clone.control_model, owns_weights=False)
        )

    clone.pre_run, clone.copy = pre_run, partial(_copy_control_lora, clone, accelerator)
    return clone


class Forward:
    def __init__(self, accelerator: Accelerator, network: nn.Module, *, owns_weights: bool) -> None:
        """Weights that belong to the UNet can be rewritten by its hooks unannounced, so no copy of them is kept."""
        self._accelerator, self._network, self._owns_weights = accelerator, network, owns_weights
        self._hint = Memo()

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        network, accelerator = self._network, self._accelerator
        hooked = "it has a torch hook or a replaced forward" if has_own_forward(network) else None
        if objection := hooked or accelerator.objection(network, network.forward) or accelerator.lack_of_room(x):
            accelerator.stand_aside(objection)
            return network(x, *args, **kwargs)
        version = weight_versions.version(network) if self._owns_weights else None
        with accelerator.deployed(network, version, x.device, partial(memory.sampling_activations, x)) as deployment:
            block = deployment.block(HINT, network.get_submodule(HINT))
            # The hint's embedding is convolutions alone, which ignore the timestep and the prompt that they are passed.
            plain = all(hasattr(m, "kernel_size") or isinstance(m, nn.SiLU) for m in block.module.children())
            embed = (lambda hint: self._hint(block, hint, None)) if plain else None
            call = ControlNetCall((x, *args), kwargs, embed)
            if call.key and accelerator.engine.full_graphs:
                return full_graph.run(deployment, network, call)
            return call.run_on(deployment.proxy(network))


class ControlNetCall(full_graph.ModelCall):
    """The hint is embedded beforehand, so that a joined graph takes the kept embedding as one more input."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], embed: Callable[[Tensor], Tensor] | None) -> None:
        self._args, self._kwargs, self._embed = args, kwargs, embed
        self._hint, self._embedded = kwargs.get("hint"), None
        if embed and isinstance(self._hint, Tensor) and self._hint.ndim == 4 and "control_type" not in kwargs:
            self._embedded = embed(self._hint)
        try:
            self.key, self.tensors = keyed((args, kwargs, self._embedded))
        except Unrecordable:
            self.key = None

    def run_on(self, proxy: Any) -> Any:
        if self._embed:
            proxy._modules[HINT] = proxy_of(proxy._modules[HINT], self._embedding)
        return proxy.forward(*self._args, **self._kwargs)

    def _embedding(self, hint: Tensor, *_: Any) -> Tensor:
        assert self._embed is not None
        return self._embed(hint) if self._embedded is None or hint is not self._hint else self._embedded
