"""Other packs' nodes that apply torch.compile to a network, a part of one or its forward."""

import pytest
import torch

from onediff_comfy.deploy.model.compiled import COMPILED
from support.rig import vae_dtype
from support.third_party import resident
from support.transformers import drawn_by
from support.workflows import FAST, checkpoint, control, custom_node, fast_net, node, picture

SMALL = {"size": (32, 32), "steps": 1, "cfg": 1.0}
WORKFLOWS = {  # Under dynamic VRAM, stock itself fails on the queue after such a swap.
    "sdxl": lambda *chain: picture(resident, *chain, **SMALL),
    "flux": lambda *chain: drawn_by("flux", resident, *chain, **SMALL),
}


@pytest.fixture(autouse=True)
def no_leftovers(rig):
    yield
    rig.comfyui.free_memory()
    torch.compiler.reset()


def _compiled(target):
    return torch.compile(target, backend="eager")


@custom_node
def compiling(model, path="diffusion_model"):
    clone = model.clone()
    clone.add_object_patch(path, _compiled(clone.get_model_object(path)))
    return clone


@pytest.mark.parametrize("family", WORKFLOWS)
def test_a_compiled_network_runs_as_stock_and_costs_later_queues_nothing(rig, family):
    workflow = WORKFLOWS[family]
    for chain in ((FAST, compiling), (compiling, FAST)):
        (run,) = rig.follows(workflow(*chain), in_graphs=False)
        assert list(run.unet.reasons) == [COMPILED] and not run.unet.replays
    rig.follows(workflow(lambda model: node.ModelSpeedup(model=model, inplace=True)))  # The swap is still there.


@pytest.mark.parametrize("path", ["diffusion_model.forward", "diffusion_model.double_blocks.0"])
def test_a_compiled_part_is_left_to_the_compiler(rig, path):
    workflow = WORKFLOWS["flux"]
    (run,) = rig.follows(workflow(FAST, lambda model: compiling(model, path)), in_graphs=False)
    assert any("compiles" in reason for reason in run.unet.fallbacks) and run.unet.work_in_graphs < 1
    rig.follows(workflow(FAST))


@custom_node
def compiling_control(control_net):
    clone = control_net.copy()
    clone.control_model = _compiled(clone.control_model)
    return clone


@custom_node
def compiling_decoder(vae):
    vae.first_stage_model.decoder = _compiled(vae.first_stage_model.decoder)
    return vae


def test_a_compiled_controlnet_and_decoder(rig):
    latent = picture(FAST, controls=[control(compiling_control(fast_net()))], **SMALL)
    workflow = node.VAEDecode(samples=latent, vae=compiling_decoder(node.VaeSpeedup(vae=checkpoint()[2])))
    stock = rig.stock(workflow)
    rig.comfyui.free_memory()
    (run,) = rig.follows(workflow, dtype=vae_dtype(), in_graphs=False)
    assert COMPILED in run.vae.reasons and run.unet.replays and stock.value.std() > 0
