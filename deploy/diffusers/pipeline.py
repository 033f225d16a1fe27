"""The public API for diffusers pipelines."""

import copy
import logging

from diffusers import DiffusionPipeline, ModelMixin
from torch import nn

from ..backends import candidates
from ..model.discover import block_classes
from ..report import Report
from .alias import Alias, alias
from .found import FoundModel
from .model import DeployedModel
from .parts import WITH_A_RECORD

log = logging.getLogger("onediff_comfy")


def deploy_pipeline(pipeline: DiffusionPipeline, engine: str = "auto") -> DiffusionPipeline:
    """Returns a copy of `pipeline` whose denoisers, ControlNets and VAE run on `engine`. The original stays eager.

    The two share their models, so whatever is done to a model through either shows in both. A component that is
    replaced later, such as the scheduler, changes only on the pipeline on which it is set.
    """
    if not isinstance(pipeline, DiffusionPipeline):
        raise TypeError(f"a diffusers pipeline is needed, not a {type(pipeline).__name__}")
    candidates(engine)  # Raises for an unknown name.
    deployed = copy.copy(pipeline)
    for name, component in vars(pipeline).items():
        model = component.stock if isinstance(component, Alias) else component
        if not (isinstance(model, nn.Module) and isinstance(model, ModelMixin)):
            if model is not None and name in ("unet", "controlnet", "vae", "transformer"):
                log.warning("%s runs as stock because %s is no diffusers model", name, type(model).__name__)
            continue
        is_vae = hasattr(type(model), "encode") and hasattr(type(model), "decode")
        methods = ("encode", "decode") if is_vae else ("__call__",)
        if isinstance(model, WITH_A_RECORD):
            vars(deployed)[name] = alias(model, methods, DeployedModel(name, engine))
        elif blocks := block_classes(model):
            vars(deployed)[name] = alias(model, methods, FoundModel(name, engine, blocks, is_repeated=not is_vae))
        else:
            log.warning("%s runs as stock because %s has no list of blocks", name, type(model).__name__)
    return deployed


def take_reports(pipeline: DiffusionPipeline) -> dict[str, Report]:
    """Returns and resets each deployed component's report of what ran in graphs and what did not."""
    return {name: model.deployed.take_report() for name, model in vars(pipeline).items() if isinstance(model, Alias)}
