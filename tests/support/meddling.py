"""What packs replace or edit behind ComfyUI's back. Each change is a context manager, given the UNet and an amount."""

import copy
import functools
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch as replaced

import torch
import torch.nn.functional as F

from .workflows import custom_node


def _scaling(space, name, amount):
    function = getattr(space, name)
    return replaced.object(space, name, functools.wraps(function)(lambda *a, **k: function(*a, **k) * amount))


@contextmanager
def comfyuis_sdpa(unet, amount):
    import comfy.ops
    from comfy.ldm.modules import attention

    through_it = replaced.object(attention, "optimized_attention", attention.attention_pytorch)
    with _scaling(comfy.ops, "scaled_dot_product_attention", amount), through_it:
        yield


def attention_under_its_own_name(unet, amount):
    from comfy.ldm.modules import attention

    inner = attention.optimized_attention.__wrapped__
    changed = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs) * amount)
    return replaced.object(attention, "optimized_attention", attention.wrap_attn(changed))


def torch_cat(unet, amount):
    cat = torch.cat
    return replaced.object(torch, "cat", lambda parts, dim=0: cat(parts, dim) * (1 + amount / 4 if dim == 1 else 1))


def gelu(unet, amount):
    return _scaling(F, "gelu", amount)


def sags_attention(unet, amount):
    import nodes

    sag = sys.modules[nodes.NODE_CLASS_MAPPINGS["SelfAttentionGuidance"].__module__]
    attend = sag.attention_basic_with_sim

    def changed(*args, **kwargs):
        out, scores = attend(*args, **kwargs)
        return out * 4 * amount, scores

    return replaced.object(sag, "attention_basic_with_sim", changed)


def an_attribute(unet, amount):
    return replaced.object(unet.middle_block[0].out_layers[0], "eps", 10 + 9 * amount)


def a_class_forward(unet, amount):
    return _scaling(type(unet.middle_block[1].transformer_blocks[0]), "forward", amount)


def a_hook(unet, amount):
    return unet.middle_block[1].transformer_blocks[1].ff.register_forward_hook(lambda _, args, out: out * 4 * amount)


CHANGES = {
    change.__name__: change
    for change in (
        comfyuis_sdpa,
        attention_under_its_own_name,
        torch_cat,
        gelu,
        sags_attention,
        an_attribute,
        a_class_forward,
        a_hook,
    )
}


def _edits_the_context(model, amount, is_due, undo):
    """It also lengthens the keys, so that a replay which was recorded without that has to start again."""

    def patch(q, k, v, options):
        if not is_due(options) or options["block_index"] == 0:
            return q, k, v
        k.mul_(1 + amount / 4)
        longer = torch.cat([k, k[:, :3]], 1)[None]
        return q, longer[0], longer[0]

    model.set_model_attn2_patch(patch)


def _edits_its_layer(model, amount, is_due, undo):
    """One norm has run already, and the other is still to come."""
    unet = model.model.diffusion_model

    def patch(x, options):
        if is_due(options):
            stage, number = options["block"]
            block = unet.middle_block if stage == "middle" else getattr(unet, f"{stage}_blocks")[number]
            layer = block[1].transformer_blocks[options["block_index"]]
            for norm in (layer.norm1, layer.norm3):
                undo.enter_context(replaced.object(norm, "eps", 50 + 49 * amount))
        return x

    model.set_model_attn2_output_patch(patch)


def _edits_its_layer_and_takes_it_back(model, amount, is_due, undo):
    norm = model.model.diffusion_model.middle_block[1].transformer_blocks[0].norm2

    def patch(x, options):
        undo.close()
        if is_due(options) and options["block"][0] == "middle" and options["block_index"] == 0:
            undo.enter_context(replaced.object(norm, "weight", torch.nn.Parameter(norm.weight * 8 * amount, False)))
        return x

    model.set_model_attn1_output_patch(patch)


PATCHES = {
    patch.__name__[1:]: patch for patch in (_edits_the_context, _edits_its_layer, _edits_its_layer_and_takes_it_back)
}
KINDS = [*CHANGES, *PATCHES]
TIMES = ["always", "first step", "later steps"]


@custom_node
def _meddled(model, kind, when, amount):
    def is_due(options):
        return when == "always" or (options["sigmas"][0] == options["sample_sigmas"][0]) == (when == "first step")

    def apply_model(executor, *args, **kwargs):
        with undo:
            if kind in CHANGES and is_due(args[-1]):
                undo.enter_context(CHANGES[kind](executor.class_obj.diffusion_model, amount))
            return executor(*args, **kwargs)

    clone, undo = model.clone(), ExitStack()
    clone.add_wrapper("apply_model", apply_model)
    if kind in PATCHES:
        PATCHES[kind](clone, amount, is_due, undo)
    return clone


def meddling(kind, when="always", amount=-1.0):
    """A step in a model's chain."""
    return lambda model: _meddled(model, kind, when, amount)


def _scaled_copy(network, method, amount):
    """A network of the pack's own making, on the same weights."""
    changed, call = copy.copy(network), getattr(network, method)

    def scaled(*args, **kwargs):
        result = call(*args, **kwargs)
        if isinstance(result, dict):
            return {place: [amount * each for each in residuals] for place, residuals in result.items()}
        return amount * result

    setattr(changed, method, scaled)
    return changed


@custom_node
def with_wrapped_control_model(control_net, amount):
    clone = control_net.copy()
    clone.control_model = _scaled_copy(control_net.control_model, "forward", amount)
    return clone


@custom_node
def with_changed_decoder(vae, amount):
    """A copy of the network, down to the layer that is changed."""
    import comfy.model_management as manager

    manager.load_models_gpu([vae.patcher])  # Dynamic VRAM prepares the layers at a load, and would miss the copy.
    clone = copy.copy(vae)
    network = clone.first_stage_model = copy.copy(vae.first_stage_model)
    network._modules = dict(network._modules)
    decoder = network.decoder = copy.copy(network.decoder)
    decoder._modules = dict(decoder._modules)
    decoder.norm_out = copy.copy(decoder.norm_out)
    decoder.norm_out.eps = 1000 + 900 * amount
    return clone
