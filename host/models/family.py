"""Describes a model family to the accelerator. Only a `Family` names a model's classes and arguments."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...deploy.call import Call
from ...deploy.model.proxy import Classify, Kind
from ...deploy.report import Work
from ...graph.fallback import Fallback

FOREIGN_KIND = "Its loader makes a kind of model that OneDiff does not support."
"""The user-facing message for a model object that is not one of ComfyUI's own."""


@dataclass(frozen=True)
class Family:
    name: str
    """The kind of model, as it appears in a report's JSON."""
    recognises: Callable[[Any], bool]
    classify: Classify
    work: Callable[[Any, str], Work]
    """Returns how the FLOPs of the named method are distributed over the network's layers."""
    measuring: Callable[[nn.Module, str], AbstractContextManager[Any]] = lambda network, method: nullcontext()
    """Returns a context manager that measures a call of the named method, as far as `work` needs."""
    runs_every_step: bool = False
    """Whether a sampler calls the model at every step, which makes CUDA graphs worth capturing."""
    runs_on_proxy: bool = False
    """Whether the model's own code may run on a proxy. Otherwise its blocks are redirected."""
    prepared: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
    """Returns a context manager that makes the network recordable for one call."""
    title: str | None = None
    """The model's name in the status, if it differs from `name`."""
    arguments: tuple[str, ...] = ()
    """The names of the forward's positional arguments, which `bind` needs."""
    takes_fp8: bool = False
    """Whether the model has GEMMs that the fp8 booster can convert."""
    helpers: Callable[[], list[Any]] = list
    """Returns the functions to which the forward passes its layers. Packs swap them, so they are not cached."""
    is_part: Callable[[nn.Module], bool] = lambda module: False
    """Returns whether a module inside a block is worth a graph of its own."""
    ignores_training: Callable[[nn.Module], bool] = lambda module: False
    """Returns whether a module behaves the same whatever its `training` flag.

    ComfyUI leaves the flag on in a ControlNet, whose blocks can share the UNet's recordings if none reads it.
    """
    engines: tuple[str, ...] = ("cuda", "oneflow")
    """The names of the engines that can run this family."""
    labels: frozenset[str] = frozenset()
    """Attributes that guards ignore, because they only number the blocks or `call` treats them as inputs."""
    call: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Call] = Call
    """Describes a call of a block that takes no `transformer_options`."""
    has_skips: bool = False
    """Whether the model is a UNet with skip connections, whose deep blocks DeepCache can skip."""

    def is_block(self, path: str, module: nn.Module) -> bool:
        return self.classify(path, module) is Kind.BLOCK

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Maps a forward call's arguments to their names. Raises `Fallback` if there are too many."""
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
    """The name of the submodule that embeds the hint."""
    ignores_step: Callable[[nn.Module], bool]
    """Returns whether the hint block's output depends on the hint alone."""
    built_from_denoiser: type
    """The ControlNet class that builds its network from the denoiser's weights before every run."""
    runs_once: type
    """The ControlNet class that runs only once per image."""
