"""Nodes that do what other packs do to a model. Their patches log each call, to be compared with stock's."""

import numpy as np
import torch

from .rig import CALLS
from .workflows import custom_node

_PER_RUN = ("uuids", "wrappers", "callbacks", "patches", "patches_replace")


def note(name, options, *tensors):
    """Logs everything that a patch can see, except the activations' values."""
    seen = {key: _plain(key, value) for key, value in options.items() if key != "prefetch_dynamic_vbars"}
    CALLS.append((name, seen, [(type(t), t.shape, t.dtype, t.device, t.is_contiguous()) for t in tensors]))


def _plain(key, value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return "present" if key in _PER_RUN or callable(value) else repr(value)


def attention(q, k, v, options):
    from comfy.ldm.modules.attention import optimized_attention

    return optimized_attention(q, k, v, options["n_heads"])


def _reads_sigma(model, amount):
    """Imitates IPAdapter: patches every cross-attention, for a range of sigmas, and by cond or uncond."""

    def patch(q, k, v, options):
        note("attn2", options, q, k, v)
        result = attention(q, k, v, options)
        if options["sigmas"].detach().cpu()[0].item() < 1:
            return result
        rows = torch.tensor(options["cond_or_uncond"]).repeat_interleave(len(q) // len(options["cond_or_uncond"]))
        return result + amount * (1 - rows).to(q)[:, None, None] * v[:, :1]

    for stage in ("input", "middle", "output"):
        for number in range(6):
            for layer in range(2):
                model.set_model_attn2_replace(patch, stage, number, layer)


def _keeps_state(model, amount):
    """Keeps a tensor from the call before, which a later replay must not overwrite."""
    kept = {}

    def patch(x, options):
        note("middle", options, x)
        place = (options["block"], options["block_index"])
        earlier, kept[place] = kept.get(place, x), x
        first_step = options["sigmas"][0] == options["sample_sigmas"][0]
        return x if first_step else x + amount * (earlier - x.flip(1))

    model.set_model_patch(patch, "middle_patch")


def _uses_numpy(model, amount):
    def patch(x, options):
        note("attn1 output", options, x)
        return torch.from_numpy(np.tanh(x.float().cpu().numpy()) * (1 + 2 * amount)).to(x)

    model.set_model_attn1_output_patch(patch)


def _draws_noise(model, amount):
    def patch(x, options):
        note("attn2 output", options, x)
        return x + amount * torch.randn_like(x)

    model.set_model_attn2_output_patch(patch)


def _edits_in_place(model, amount):
    def patch(q, k, v, options):
        note("attn1", options, q, k, v)
        k[:, ::2] *= 1 - amount  # q and v are the same tensor.
        return q, k, v

    model.set_model_attn1_patch(patch)


def _changes_shapes(model, amount):
    """Lengthens the keys and values from the second step on, like reference-only control."""

    def patch(q, k, v, options):
        note("attn1", options, q, k, v)
        if options["sigmas"][0] == options["sample_sigmas"][0]:
            return q, k, v
        longer = torch.cat([k, amount * k.flip(0) + amount], dim=1)
        return q, longer, longer

    model.set_model_attn1_patch(patch)


def _leaves_notes(model, amount):
    """One patch writes into the options that it shares with the next."""

    def write(q, k, v, options):
        note("attn2", options, q, k, v)
        options["gain"] = 1 + amount * (1 + options["block_index"])
        return q, k, v

    def read(x, options):
        note("attn2 output", options, x)
        return x * options["gain"]

    model.set_model_attn2_patch(write)
    model.set_model_attn2_output_patch(read)


def _overrides_attention(model, amount):
    def override(function, q, k, v, *args, **kwargs):
        note("attention", kwargs["transformer_options"], q, k, v)
        return function(q * (1 - amount), k, v, *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def _views_between_blocks(model, amount):
    """Calls `view` between blocks, which fails on any layout but stock's."""

    def shifted(h):
        return (h.view(len(h), -1) + 0.2 * amount * h.view(len(h), -1).roll(1, 1)).view(h.shape)

    def on_the_way_down(h, options):
        note("input", options, h)
        return shifted(h)

    def on_the_way_up(h, skip, options):
        note("output", options, h, skip)
        return shifted(h), shifted(skip)

    model.set_model_input_block_patch(on_the_way_down)
    model.set_model_output_block_patch(on_the_way_up)


def _edits_the_skip_through_its_alias(model, amount):
    def patch(h, options):
        note("after skip", options, h)
        return h.add_(0.3 * amount)

    model.set_model_input_block_patch_after_skip(patch)


def _patches_the_embedding(model, amount):
    def patch(embedding, channels, options):
        note("embedding", options, embedding)
        return embedding + amount

    model.set_model_emb_patch(patch)


def _wraps_the_unet(model, amount):
    """Calls the UNet twice and holds the first result meanwhile."""

    def wrapper(executor, x, *args, **kwargs):
        note("unet", args[4], x)
        first = executor(x, *args, **kwargs)
        second = executor(x.flip(-1), *args, **kwargs)
        note("after", args[4], first, second)
        return first + amount * (second - first) / 2

    model.add_wrapper("diffusion_model", wrapper)


def _wraps_the_model_function(model, amount):
    def wrapper(apply_model, call):
        note("model", call["c"]["transformer_options"], call["input"])
        return apply_model(call["input"].roll(round(4 * amount), -1), call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


PATCHES = {
    function.__name__[1:]: function
    for function in (
        _reads_sigma,
        _keeps_state,
        _uses_numpy,
        _draws_noise,
        _edits_in_place,
        _changes_shapes,
        _leaves_notes,
        _overrides_attention,
        _views_between_blocks,
        _edits_the_skip_through_its_alias,
        _patches_the_embedding,
        _wraps_the_unet,
        _wraps_the_model_function,
    )
}


@custom_node
def _patched(model, kind, amount):
    clone = model.clone()
    PATCHES[kind](clone, amount)
    return clone


def foreign(kind, amount=1.0):
    """Returns a step for a model's chain that adds the patch `kind`."""
    return lambda model: _patched(model, kind, amount)


def during_runs(model, change):
    """Returns a clone whose UNet is changed while it samples. `change(unet)` is a context manager."""

    def sample(executor, guider, *args, **kwargs):
        with change(guider.inner_model.diffusion_model):
            return executor(guider, *args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("sampler_sample", sample)
    return clone


@custom_node
def resident(model):
    """Disables dynamic VRAM for the model, also in stock, since it bypasses a layer's weight and torch's forward."""
    from onediff_comfy.runner.standins.weights import eager_layers

    with eager_layers():  # A lazy layer would keep the file's dtype, and outside dynamic VRAM nothing casts it.
        return model.clone(disable_dynamic=True) if hasattr(model, "is_dynamic") else model
