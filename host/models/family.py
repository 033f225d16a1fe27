"""What the host has to know about one kind of model. Only a family's record names its classes and arguments."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...deploy.call import Call
from ...deploy.proxy import Classify, Kind
from ...deploy.report import Work
from ...graph.fallback import Fallback

FOREIGN_KIND = "Its loader makes a kind of model that OneDiff does not support."
"""The summary of the reason for an object that is not one of ComfyUI's own."""


@dataclass(frozen=True)
class Family:
    name: str
    """The kind of model, as a report's JSON has it."""
    recognises: Callable[[Any], bool]
    classify: Classify
    work: Callable[[Any, str], Work]
    """How the arithmetic of the named method is spread over the network's layers."""
    measuring: Callable[[nn.Module, str], AbstractContextManager[Any]] = lambda network, method: nullcontext()
    """Surrounds a call of the named method, and collects from it whatever `work` needs."""
    runs_every_step: bool = False
    """Whether a sampler calls the model at every step, which makes CUDA graphs worth capturing."""
    runs_on_proxy: bool = False
    """Whether the model's own code may run on a proxy. Otherwise its blocks are redirected."""
    prepared: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
    """Brings the network into a form that can be recorded, for one call."""
    title: str | None = None
    """What the status calls it, if not `name`."""
    arguments: tuple[str, ...] = ()
    """The names of the forward's positional arguments, which `bind` needs."""
    takes_fp8: bool = False
    """Whether it has matrix multiplications that the fp8 booster can take."""
    helpers: Callable[[], list[Any]] = list
    """The functions to which the forward hands its layers, looked up anew because packs swap them."""
    is_part: Callable[[nn.Module], bool] = lambda module: False
    """Whether a module inside a block is worth a graph of its own."""
    ignores_training: Callable[[nn.Module], bool] = lambda module: False
    """ComfyUI leaves that flag on in a ControlNet, whose blocks can share the UNet's recordings if none reads it."""
    engines: tuple[str, ...] = ("cuda", "oneflow")
    """Those that can run it."""
    labels: frozenset[str] = frozenset()
    """Attributes that no guard looks at: they only number the blocks, or `call` treats them as inputs."""
    call: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Call] = Call
    """Describes a call of a block that takes no `transformer_options`."""
    has_skips: bool = False
    """Whether it is a UNet with skip connections, whose deep blocks DeepCache can leave out."""

    def is_block(self, path: str, module: nn.Module) -> bool:
        return self.classify(path, module) is Kind.BLOCK

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        if len(args) > len(self.arguments):
            raise Fallback(
                f"the {self.name} is passed arguments that onediff-comfy does not know",
                "update it",
                summary="This ComfyUI calls the model in a way that is new to OneDiff. Update onediff-comfy.",
            )
        return dict(zip(self.arguments, args, strict=False), **kwargs)


@dataclass(frozen=True, kw_only=True)
class ControlFamily(Family):
    hint_block: str
    """The child that embeds the hint."""
    ignores_step: Callable[[nn.Module], bool]
    """Whether that child's result depends on the hint alone."""
    built_from_denoiser: type
    """The kind of ControlNet that builds its network from the denoiser's weights before every run."""
    runs_once: type
    """The kind that runs once per picture."""
