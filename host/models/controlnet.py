"""The hook into a ControlNet: a proxy of its network, which ComfyUI's copies of the ControlNet carry along.

Strength, time range, chaining and merging stay with ComfyUI.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy import full_graph
from ...deploy.memo import Memo
from ...deploy.proxy import Deployment, original, proxy_of
from ...graph.fallback import Fallback
from .. import memory
from ..accelerator import Accelerator, or_stock
from ..patches.slots import trust
from ..settings import Settings
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_versions
from . import sd_unet
from .family import ControlFamily


@or_stock("ControlNet")
def accelerate(control_net: Any, settings: Settings) -> Any:
    import comfy.model_management as manager

    family = sd_unet.controlnet()
    if isinstance(control_net, family.built_from_denoiser):
        accelerator = Accelerator(family, settings, manager.get_torch_device(), manager.unet_dtype())
        return _copy_control_lora(control_net, partial(Forward, accelerator, family, patcher=None))
    if isinstance(control_net, family.runs_once):
        raise Fallback("a T2I adapter runs once per picture, so there is nothing to gain")
    if not family.recognises(getattr(control_net, "control_model", None)):
        raise Fallback("it is not a ControlNet for one of Stable Diffusion's UNets")
    dtype = control_net.manual_cast_dtype or control_net.control_model.dtype
    accelerator = Accelerator(family, settings, control_net.load_device, dtype)
    clone, root = control_net.copy(), control_net.control_model
    if isinstance(vars(root).get("forward"), Forward):
        root = original(root)  # An earlier node of ours made it.
    clone.control_model = proxy_of(root, Forward(accelerator, family, root, patcher=control_net.control_model_wrapped))
    return clone


def _copy_control_lora(source: Any, forward: Callable[[nn.Module], "Forward"]) -> Any:
    """A Control-LoRA builds its network anew before every run, and its copies drop our attributes."""
    clone = type(source).copy(source)

    def pre_run(*args: Any, **kwargs: Any) -> None:
        type(clone).pre_run(clone, *args, **kwargs)
        clone.control_model = proxy_of(clone.control_model, forward(clone.control_model))

    clone.pre_run, clone.copy = pre_run, partial(_copy_control_lora, clone, forward)
    return clone


class Forward:
    def __init__(self, accelerator: Accelerator, family: ControlFamily, root: nn.Module, *, patcher: Any) -> None:
        """Without a `patcher` the weights are the UNet's, whose hooks rewrite them unannounced, so no copy is kept."""
        self._accelerator, self._family, self._root = accelerator, family, root
        self._owner, self._dynamic = patcher and patcher.model, is_dynamic(patcher)
        self._hint = Memo()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        root, stock = self._root, partial(self._root, *args, **kwargs)
        try:
            arguments = self._family.bind(args, kwargs)
        except Fallback as fallback:
            self._accelerator.fall_back(fallback.reason)
            return stock()
        return self._accelerator.call(
            root,
            root.forward,
            arguments["x"],
            partial(self._deployed, arguments),
            stock,
            version=weight_versions.version(self._owner) if self._owner is not None else None,
            dynamic=self._dynamic,
            activations=partial(memory.sampling_activations, arguments["x"], self._dynamic),
            needs_graphs=True,
            untrusted=trust().check_hooks([root]),
        )

    def _deployed(self, arguments: dict[str, Any], deployment: Deployment) -> Any:
        """The hint is embedded first, so that a full graph takes the kept embedding as one more input."""
        name, hint = self._family.hint_block, arguments["hint"]
        block = deployment.block(name, self._root.get_submodule(name))
        embed = partial(self._hint, block) if self._family.ignores_step(block.module) else None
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
                call = ControlNetCall(self._root, forward, (arguments, embedded))
        return full_graph.run(deployment, call) if call else forward(deployment.proxy(self._root))


class ControlNetCall(full_graph.ModelCall):
    def __init__(self, root: nn.Module, forward: Callable[[nn.Module], Any], inputs: tuple[Any, ...]) -> None:
        super().__init__(root, inputs, {})
        self._forward = forward

    def run(self, on_break: Any, recorder: Any) -> Any:
        return self._forward(self.module)
