"""What packs replace or edit behind ComfyUI's back. Each change is a context manager, given the UNet and an amount."""

import copy
import functools
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch as replaced

import torch
import torch.nn.functional as F

from .meddling_anywhere import ANYWHERE, flipped_or_doubled
from .rig import CALLS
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

    inner = getattr(attention.optimized_attention, "__wrapped__", attention.optimized_attention)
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
} | ANYWHERE


def _edits_the_context(model, amount, is_due, undo):
    """Edits the context in place and lengthens the keys, so that a replay recorded without that must restart."""

    def patch(q, k, v, options):
        if not is_due(options) or options["block_index"] == 0:
            return q, k, v
        k.mul_(1 + amount / 4)
        longer = torch.cat([k, k[:, :3]], 1)[None]
        return q, longer[0], longer[0]

    model.set_model_attn2_patch(patch)


def _edits_its_layer(model, amount, is_due, undo):
    """Edits two norms of the patch's own layer: one that has already run, and one that has not."""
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


def _writes_weights_and_takes_it_back(model, amount, is_due, undo):
    """Writes to weights that the rest of the patch's transformer and the next block use, and later undoes it."""
    middle = model.model.diffusion_model.middle_block

    def patch(x, options):
        CALLS.append(options["block"])
        undo.close()
        if is_due(options) and options["block"][0] == "middle":
            undo.enter_context(flipped_or_doubled(middle, amount))
        return x

    model.set_model_attn2_output_patch(patch)


PATCHES = {
    patch.__name__[1:]: patch
    for patch in (
        _edits_the_context,
        _edits_its_layer,
        _edits_its_layer_and_takes_it_back,
        _writes_weights_and_takes_it_back,
    )
}
KINDS = [*CHANGES, *PATCHES]
TIMES = ["always", "first step", "later steps"]


def _is_due(when, options):
    return when == "always" or (options["sigmas"][0] == options["sample_sigmas"][0]) == (when == "first step")


@custom_node
def _meddled(model, kind, when, amount):
    is_due = functools.partial(_is_due, when)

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
    """Returns a step for a model's chain that applies the change `kind`."""
    return lambda model: _meddled(model, kind, when, amount)


@custom_node
def meddled_control(control_net, kind, when, amount):
    """Returns a ControlNet whose copies all apply the change around each of their calls."""

    def with_meddling(source):
        def get_control(*args):
            due = _is_due(when, args[-1])
            with ANYWHERE[kind](clone.control_model, amount) if due else ExitStack():
                return type(clone).get_control(clone, *args)

        clone = type(source).copy(source)
        clone.get_control, clone.copy = get_control, lambda: with_meddling(clone)
        return clone

    return with_meddling(control_net)


@custom_node
def decoded_thrice(samples, vae, kind, amount):
    """Decodes three times in one node, with the change applied during the second."""
    import comfy.model_management as manager

    def decode():
        return vae.first_stage_model.decode(samples["samples"].to(vae.device, vae.vae_dtype)).float().cpu()

    manager.load_models_gpu([vae.patcher])
    before = decode()
    with ANYWHERE[kind](vae.first_stage_model, amount):
        during = decode()
    return torch.cat([before, during, decode()])


def _copied_down_to(network, path):
    """Shallow-copies each module along `path` in `network`, which is already a copy, and returns the last."""
    for name in path.split("."):
        network._modules = dict(network._modules)
        network._modules[name] = copy.copy(network._modules[name])
        network = network._modules[name]
    return network


def _scaled(result, amount):
    if isinstance(result, dict):
        return {place: [amount * each for each in residuals] for place, residuals in result.items()}
    return amount * result


def _edited_copy(network, method, norm, edit, amount):
    """Returns an edited shallow copy of `network` that shares its weights."""
    changed, base, call = copy.copy(network), type(network), getattr(network, method)
    if edit == "method":
        setattr(changed, method, lambda *args, **kwargs: _scaled(call(*args, **kwargs), amount))
    elif edit == "class":
        members = {method: lambda *args, **kwargs: _scaled(getattr(base, method)(*args, **kwargs), amount)}
        changed.__class__ = type("Edited", (base,), members)
    elif edit == "attribute":
        _copied_down_to(changed, norm).eps = 1000 + 450 * amount
    else:
        parent, _, name = norm.rpartition(".")
        parent = _copied_down_to(changed, parent)
        parent._modules = parent._modules | {name: torch.nn.LeakyReLU(amount)}
    return changed


EDITS = ["method", "class", "attribute", "child"]


@custom_node
def with_edited_control_model(control_net, edit, amount):
    import comfy.model_management as manager

    manager.load_models_gpu(control_net.get_models())  # Dynamic VRAM would miss the copy at a later load.
    clone = control_net.copy()
    clone.control_model = _edited_copy(
        control_net.control_model, "forward", "input_blocks.1.0.out_layers.0", edit, amount
    )
    return clone


@custom_node
def with_edited_network(vae, edit, amount):
    import comfy.model_management as manager

    manager.load_models_gpu([vae.patcher])  # Dynamic VRAM prepares the layers at a load, and would miss the copy.
    clone = copy.copy(vae)
    clone.first_stage_model = _edited_copy(vae.first_stage_model, "decode", "decoder.norm_out", edit, amount)
    return clone
