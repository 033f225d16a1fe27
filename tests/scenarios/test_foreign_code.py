"""Packs that change the modules themselves: replaced forwards, torch hooks, attributes, globals and added layers."""

import copy
import functools
from contextlib import ExitStack, contextmanager
from types import MethodType
from unittest.mock import patch as replaced

import pytest
import torch

from onediff_comfy.register_comfy import sources
from onediff_comfy.runner.errors import NodeError
from support.third_party import during_runs, note, resident
from support.workflows import FAST, custom_node, node, picture, text

PLAIN = picture(FAST)


def scaled(forward, amount):
    def scaled_forward(*args, **kwargs):
        result = forward(*args, **kwargs)
        note("forward", {}, result)
        return result * amount

    return scaled_forward


def inner_forward(unet, amount):
    """Replaces a transformer layer's forward, as reference-only control does for every layer."""
    layer = unet.middle_block[1].transformer_blocks[0]
    return replaced.object(layer, "forward", scaled(layer.forward, amount))


def block_forward(unet, amount):
    return replaced.object(unet.middle_block[0], "forward", scaled(unet.middle_block[0].forward, amount))


def class_forward(unet, amount):
    kind = type(unet.output_blocks[1][2])
    return replaced.object(kind, "forward", scaled(kind.forward, amount))


def torch_class_forward(unet, amount):
    """Replaces the forward of a torch class, as AnimateDiff does for GroupNorm."""
    return replaced.object(torch.nn.LayerNorm, "forward", scaled(torch.nn.LayerNorm.forward, amount))


def attention_function(unet, amount):
    from comfy.ldm.modules import attention

    return replaced.object(attention, "optimized_attention", scaled(attention.optimized_attention, amount))


def unet_forward(unet, amount):
    return replaced.object(unet, "_forward", scaled(unet._forward, amount))


def layer_caller(unet, amount):
    """Replaces the function that calls a block's layers with a new one, like Advanced-ControlNet's AdaIN reference."""
    from comfy.ldm.modules.diffusionmodules import openaimodel

    return replaced.object(openaimodel, "forward_timestep_embed", scaled(openaimodel.forward_timestep_embed, amount))


def conv_method(unet, amount):
    """Replaces a convolution's method, which is one way to make tiles seamless."""
    conv = unet.input_blocks[2][0].op
    return replaced.object(conv, "_conv_forward", MethodType(scaled(type(conv)._conv_forward, amount), conv))


def output_hook(unet, amount):
    return unet.middle_block[0].out_layers.register_forward_hook(scaled(lambda _, args, result: result, amount))


def input_hook(unet, amount):
    def hook(module, args):
        note("hook", {}, *args)
        return (args[0].view(len(args[0]), -1).mul(amount).view(args[0].shape), *args[1:])

    return unet.middle_block[2].register_forward_pre_hook(hook)


def global_hook(unet, amount):
    def hook(module, args, result):
        return result * amount if module is unet.middle_block[0] else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


class Motion(torch.nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        note("motion", {}, x)
        return x.view(len(x), -1).mul(self.amount).view(x.shape)


@contextmanager
def added_layer(unet, amount):
    """Adds a layer to the UNet, like AnimateDiff's motion modules."""
    unet.input_blocks[3].append(Motion(amount))
    try:
        yield
    finally:
        del unet.input_blocks[3][-1]


@contextmanager
def circular_padding(unet, amount):
    """Switches convolutions to circular padding, which is the other way to make tiles seamless."""
    with ExitStack() as stack:
        for module in unet.modules():
            if isinstance(module, torch.nn.Conv2d):
                stack.enter_context(replaced.object(module, "padding_mode", "circular" if amount > 0 else "reflect"))
        yield


GRAPH_BREAKS = {
    inner_forward: {"middle_block.1": ["transformer_blocks.0"]},
    output_hook: {"middle_block.0": ["out_layers"]},
}
"""Changes to a single module inside a block. On the `cuda` engine, only that module leaves the graph."""

# Maps each change to the blocks that must fall back. None means several.
CHANGES = {
    inner_forward: {"middle_block.1"},
    block_forward: {"middle_block.0"},
    class_forward: {"output_blocks.1.2", "output_blocks.3.2"},
    torch_class_forward: set(),
    attention_function: None,
    unet_forward: None,
    layer_caller: None,
    conv_method: {"input_blocks.2.0"},
    output_hook: {"middle_block.0"},
    input_hook: {"middle_block.2"},
    global_hook: None,
    added_layer: set(),
    circular_padding: set(),
}


@custom_node
def changed(model, kind, amount):
    change = next(change for change in CHANGES if change.__name__ == kind)
    return during_runs(model, lambda unet: change(unet, amount))


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_changed_code_takes_effect_and_is_forgotten_when_it_goes(rig, change):
    def workflow(amount):
        return picture(resident, FAST, lambda model: changed(model, change.__name__, amount))

    plain = picture(resident, FAST)
    _, *runs, after = rig.follows(plain, workflow(0.3), workflow(-1.0), plain, in_graphs=False)
    for run in runs:
        if CHANGES[change] is None:
            assert run.unet.fallbacks
        elif change in GRAPH_BREAKS and rig.engine == "cuda":
            run.assert_all_in_graphs(rig.engine)
            assert run.unet.called == GRAPH_BREAKS[change] and run.unet.opaque_packs == {"test_foreign_code.py"}
        else:
            fallen = set().union(*run.unet.fallbacks.values())
            assert fallen >= CHANGES[change] and run.unet.in_graphs == run.unet.blocks - len(CHANGES[change])
    assert runs[1].recordings == 0 or change is circular_padding
    after.assert_all_in_graphs(rig.engine)
    assert after.recordings == 0


@pytest.mark.parametrize(
    "change, inside",
    [
        (inner_forward, "middle_block.1.transformer_blocks.0.attn1"),
        (block_forward, "middle_block.0.in_layers"),
        (attention_function, "input_blocks.3.1.transformer_blocks.0.ff"),
        (unet_forward, "middle_block.1"),
        (layer_caller, "middle_block.0"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.every_engine
def test_the_layers_that_untrusted_code_calls_run_in_graphs(rig, change, inside):
    workflow = picture(resident, FAST, lambda model: changed(model, change.__name__, 0.3))
    (run,) = rig.follows(workflow, baseline=picture(resident), in_graphs=False)
    assert inside in run.unet.replayed and not any(inside in blocks for blocks in run.unet.fallbacks.values())
    assert not rig.ours(redirected(workflow, workflow.inputs["model"])).value


@custom_node
def redirected(samples, model):
    return any("_compiled_call_impl" in vars(module) for module in model.model.modules())


class Listener:
    options = None


def listening(original):
    """Wraps a transformer layer's forward, as Easy-Use and LayerDiffuse do for every layer on import."""

    @functools.wraps(original)
    def forward(self, x, context=None, transformer_options=None):
        Listener.options = transformer_options
        return original(self, x, context, transformer_options)

    return forward


def test_a_known_wrapper_costs_nothing_and_any_other_version_only_itself(rig, monkeypatch):
    from comfy.ldm.modules.attention import BasicTransformerBlock

    rig.stock(PLAIN)
    monkeypatch.setattr(BasicTransformerBlock, "forward", listening(BasicTransformerBlock.forward))
    (unknown,) = rig.follows(PLAIN, in_graphs=False)
    assert (
        len(unknown.unet.called) == 7 and not unknown.unet.reasons and len(unknown.unet.replayed) > unknown.unet.blocks
    )

    monkeypatch.setitem(sources._PURE_SOURCES, "forward", {sources.fingerprint(BasicTransformerBlock.forward.__code__)})
    monkeypatch.setattr(BasicTransformerBlock, "forward", listening(listening(BasicTransformerBlock.forward)))
    (known,) = rig.follows(picture(FAST, seed=2), baseline=PLAIN)
    assert known.unet.joined == 2 and Listener.options == {}


@custom_node
def with_another_class(model):
    """Swaps the UNet's class, like RES4LYF's ReSDPatcher. The class stays until ComfyUI loads another clone."""
    unet, clone = model.model.diffusion_model, model.clone()
    members = {"forward": scaled(type(unet)._forward, -1.0)}
    clone.add_object_patch("diffusion_model.__class__", type("OtherUNet", (torch.nn.Module,), members))
    return clone


def test_a_class_that_an_earlier_workflow_left_on_the_unet(rig):
    rig.stock(PLAIN)
    assert rig.stock(picture(with_another_class), fresh=True).calls
    rig.follows(PLAIN)


@custom_node
def object_patched(model, amount):
    """Adds an object patch on a forward, like Token Perturbation Guidance.

    ComfyUI installs the patch, and later leaves the old forward on the instance.
    """
    clone, name = model.clone(), "diffusion_model.middle_block.1.transformer_blocks.1"
    layer = clone.get_model_object(name)
    clone.add_object_patch(f"{name}.forward", scaled(MethodType(type(layer).forward, layer), amount))
    return clone


@custom_node
def without_the_old_forward(samples, model):
    """Removes the old forward from the shared UNet, where it would hide a later test's patch of the class."""
    return vars(model.model.diffusion_model.middle_block[1].transformer_blocks[1]).pop("forward").__name__


@pytest.mark.parametrize("order", ["before", "after"])
def test_an_object_patch_on_a_forward(rig, order):
    chain = (FAST, lambda model: object_patched(model, 2.0))
    workflow = picture(*(chain[::-1] if order == "before" else chain))
    _, run, after = rig.follows(PLAIN, workflow, PLAIN, in_graphs=False)
    assert run.unet.opaque == {"BasicTransformerBlock"} if rig.engine == "cuda" else run.unet.fallbacks
    after.assert_all_in_graphs(rig.engine)
    assert rig.ours(without_the_old_forward(PLAIN, PLAIN.inputs["model"])).value == "forward"


@custom_node
def switched_in_mid_run(model):
    def switch(executor, x, *args, **kwargs):
        late = args[4]["sigmas"][0] < 1
        with circular_padding(executor.class_obj, 1) if late else ExitStack():
            return executor(x, *args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("diffusion_model", switch)
    return clone


@pytest.mark.every_engine
def test_an_attribute_that_changes_in_mid_run(rig):
    rig.follows(picture(FAST, switched_in_mid_run), baseline=PLAIN)


@custom_node
def deep_copy(model):
    """Deep-copies the model, as seamless-tiling nodes can, to leave the loader's model unchanged."""
    return copy.deepcopy(model)


def test_a_deep_copy_of_a_sped_up_model_still_follows_hook_loras(rig):
    rig.comfyui.free_memory()
    try:
        rig.stock(picture(deep_copy))
    except NodeError:
        pytest.skip(f"no model can be deep-copied in ComfyUI {rig.comfyui.version}")
    hooks = node.CreateHookLoraModelOnly(lora_name="conv.safetensors")
    hooked = node.ConditioningSetProperties(cond_NEW=text("a house"), hooks=hooks)
    rig.follows(picture(FAST, deep_copy, positive=hooked), baseline=PLAIN)
