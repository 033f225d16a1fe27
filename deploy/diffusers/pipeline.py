"""The public calls."""

import copy
import logging

from diffusers import DiffusionPipeline
from torch import nn

from ..backends import candidates
from ..report import Report
from .alias import Alias, alias
from .model import DeployedModel
from .parts import entry_points

log = logging.getLogger("onediff_comfy")

_COMPONENTS = ("unet", "controlnet", "vae", "transformer")


def deploy_pipeline(pipeline: DiffusionPipeline, engine: str = "auto") -> DiffusionPipeline:
    """A copy of `pipeline` whose UNet, ControlNets and VAE run on `engine`. The original stays eager.

    The two share their models, so whatever is done to a model through either shows in both. A component that is
    replaced later, such as the scheduler, changes only on the pipeline on which it is set.
    """
    if not isinstance(pipeline, DiffusionPipeline):
        raise TypeError(f"a diffusers pipeline is needed, not a {type(pipeline).__name__}")
    candidates(engine)  # Raises for an unknown name.
    deployed = copy.copy(pipeline)
    for name in _COMPONENTS:
        model = vars(pipeline).get(name)
        model = model.stock if isinstance(model, Alias) else model
        if methods := entry_points(model):
            vars(deployed)[name] = alias(model, methods, DeployedModel(name, engine))
        elif isinstance(model, nn.Module):
            log.warning("%s runs as stock because %s is not supported", name, type(model).__name__)
    return deployed


def take_reports(pipeline: DiffusionPipeline) -> dict[str, Report]:
    """What ran in graphs and what did not since the last time that this was asked, for each deployed component."""
    return {name: model.deployed.take_report() for name, model in vars(pipeline).items() if isinstance(model, Alias)}
