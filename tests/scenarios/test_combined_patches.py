"""Code that another pack replaces slows only that part of a block, alone or combined with other patches."""

from functools import partial
from types import MethodType

import pytest
import torch

import zoo
from onediff_comfy.host import pace
from onediff_comfy.register_comfy import sources
from support.adapters import draw
from support.peaks import peak_into
from support.rig import CALLS
from support.transformers import IN_FP32, drawn_by, load_with_layers
from support.workflows import FAST, custom_node, picture

WAN = "WAN21_T2V"
PEAKS = []


def own_layers():
    import comfy.ops

    def own(stock):
        def forward(self, x):
            CALLS.append(stock.__name__)
            return stock.forward(self, x).mul_(0.9)

        return type(stock.__name__, (stock,), {"forward": forward})

    return {kind: own(getattr(comfy.ops.manual_cast, kind)) for kind in ("Linear", "LayerNorm")}


@custom_node
def with_own_layers(name):
    import comfy.ops

    from zoo import building

    if name.endswith(".safetensors"):
        return load_with_layers(name, own_layers())
    operations = type("Operations", (comfy.ops.manual_cast,), own_layers())
    return building.load_model(name, "tiny", model_options={"custom_operations": operations})


@custom_node
def wan_model(copy=""):
    from zoo import building

    return building.load_model(WAN, "tiny")


@custom_node
def wan_prompt(seed):
    from zoo import inputs

    return inputs.conditioning(zoo.DENOISERS[WAN], 0, seed)


@custom_node
def video(frames, side):
    return {"samples": draw("video", 1, 16, frames, side, side)}


def wan(*chain, model=None, side=8, frames=2, **rest):
    conds = {"positive": wan_prompt(1), "negative": wan_prompt(2)}
    return picture(IN_FP32, *chain, model=model or wan_model(), latent=video(frames, side), **conds, **rest)


def guided(self, x, context, transformer_options, **kwargs):
    """Imitates KJNodes' NAG, which keeps its settings on the module."""
    from comfy.ldm.modules.attention import optimized_attention

    CALLS.append((type(x.shape[1]), "sigmas" in transformer_options))
    self.calls, q = getattr(self, "calls", 0) + 1, self.norm_q(self.q(x))
    wanted, unwanted = (
        optimized_attention(
            q, self.norm_k(self.k(c)), self.v(c), self.num_heads, transformer_options=transformer_options
        )
        for c in (context, context.flip(2))
    )
    return self.o(3 * wanted - 2 * unwanted)


def chunked(self, x):
    """Imitates KJNodes' chunked feed-forward for LTX, which writes into its input."""
    for part in x.chunk(2, 1):
        CALLS.append(part.shape)
        part.copy_(0.5 * torch.nn.Sequential.forward(self, part))
    return x


def overriding_what_follows(self, x, freqs, transformer_options):
    """Installs an attention override for the rest of its block, from the second step on."""
    CALLS.append("attention")
    transformer_options.pop("optimized_attention_override", None)
    made = type(self).forward(self, x, freqs, transformer_options)
    if transformer_options["sigmas"][0] < transformer_options["sample_sigmas"][0]:
        transformer_options["optimized_attention_override"] = lambda function, *a, **k: 3 * function(*a, **k)
    return made


def halved(self, x, *args, **kwargs):
    return sum([0.25 * type(self).forward(self, x, *args, **kwargs) for _ in range(2)])


def doubled(self, x, *args, **kwargs):
    return 2 * type(self).forward(self, x, *args, **kwargs)


@custom_node
def _replacing(model, part, forward):
    clone = model.clone()
    for number in range(len(model.get_model_object("diffusion_model").blocks)):
        path = f"diffusion_model.blocks.{number}.{part}".rstrip(".")
        clone.add_object_patch(f"{path}.forward", MethodType(globals()[forward], model.get_model_object(path)))
    return clone


NAG = partial(_replacing, part="cross_attn", forward="guided")
CHUNKS = partial(_replacing, part="ffn", forward="chunked")


@custom_node
def overridden(model):
    def override(function, q, k, v, *args, **kwargs):
        CALLS.append("override")
        return function(q, k, v.mul_(1.5), *args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = override
    return clone


def test_a_replaced_attention_and_feed_forward_are_graph_breaks(rig, compiled):
    chains = [NAG], [NAG, CHUNKS], [NAG, CHUNKS, overridden], [CHUNKS], []
    _, both, *_, plain = rig.follows(*[wan(FAST, *chain) for chain in chains], baseline=wan())
    assert both.unet.called["blocks.0"] == ["cross_attn", "ffn"] and not plain.unet.called
    assert (int, True) in both.calls and both.unet.opaque_packs == {"test_combined_patches.py"}
    assert compiled["attention"] and compiled["modulate"] and both.unet.work_in_called_layers > 0.4


@pytest.mark.parametrize("family", ["wan", "flux", "qwen_image"])
def test_another_packs_layers_beside_an_override_that_writes_to_its_values(rig, family):
    name = WAN if family == "wan" else rig.comfyui.stand_in(f"tiny_{family}.safetensors").name
    draws = partial(wan if family == "wan" else partial(drawn_by, family, IN_FP32), model=with_own_layers(name))
    (run,) = rig.follows(draws(FAST, overridden), baseline=draws())
    assert {"override", "Linear"} <= run.unet.opaque


def test_a_replaced_module_may_change_the_patches_in_mid_block(rig):
    workflow = wan(FAST, partial(_replacing, part="self_attn", forward="overriding_what_follows"))
    (run,) = rig.follows(workflow, baseline=wan(), in_graphs=False)
    assert "adds or removes patches" in run.unet.line() and run.unet.replays


def test_all_patches_together(rig):
    draws = partial(wan, model=with_own_layers(WAN))
    rig.follows(*[draws(FAST, NAG, CHUNKS, overridden, side=side) for side in (8, 12, 8)], baseline=draws())


@pytest.mark.parametrize("part", ["", "self_attn"], ids=["block", "attention"])
def test_a_replaced_forward_that_is_known_by_its_source_is_recorded(rig, monkeypatch, part):
    for function in (halved, doubled):
        monkeypatch.setitem(sources._PURE_SOURCES, function.__name__, {sources.fingerprint(function.__code__)})
    patches = [partial(_replacing, part=part, forward=name) for name in ("halved", "doubled")]
    runs = rig.follows(wan(FAST), *[wan(FAST, patch) for patch in patches], wan(FAST))
    assert not any(run.unet.opaque or run.unet.called for run in runs)


@custom_node
def with_swapped_classes(model, part):
    def forward(self, *args, **kwargs):
        CALLS.append(part)
        return stock.forward(self, *args, **kwargs).flip(2)

    paths, clone = [f"diffusion_model.blocks.{number}.{part}".rstrip(".") for number in (0, 1)], model.clone()
    stock = next(kind for kind in type(model.get_model_object(paths[0])).__mro__ if kind.__name__ != "Swapped")
    swapped = type("Swapped", (stock,), {"forward": forward})
    for path in paths:
        clone.add_object_patch(f"{path}.__class__", swapped)
    return clone


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
def test_a_swapped_class_costs_only_its_own_code(rig, order):
    # ComfyUI undoes an object patch by leaving the old forward on the instance, where it would hide a new class's.
    draws = partial(wan, model=wan_model(f"never patched {order}"))
    chains = [[FAST, partial(with_swapped_classes, part=part)][::order] for part in ("", "cross_attn")]
    block, attention, plain = rig.follows(
        *[draws(*chain) for chain in chains], draws(FAST), baseline=draws(), in_graphs=False
    )
    assert "Swapped runs code from test_combined_patches.py" in block.unet.line()
    assert {"blocks.0.self_attn", "blocks.0.cross_attn"} <= block.unet.replayed
    assert attention.unet.called["blocks.0"] == ["cross_attn"] and not attention.unet.reasons
    assert not (plain.unet.called or plain.unet.reasons)


@custom_node
def metered(model):
    def call(apply, given):
        with peak_into(PEAKS):
            return apply(given["input"], given["timestep"], **given["c"])

    clone = model.clone()
    clone.set_model_unet_function_wrapper(call)
    return clone


@pytest.mark.parametrize("layers", ["ComfyUI's", "another pack's"])
def test_a_warm_call_needs_no_more_memory_than_stocks(rig, monkeypatch, layers):
    from comfy.cli_args import args
    from comfy.ldm.modules import attention
    from comfy.ldm.wan import model as network

    monkeypatch.setattr(network, "optimized_attention", attention.attention_pytorch)  # The others materialise scores.
    monkeypatch.setattr(args, "disable_cuda_graphs", True, raising=False)
    monkeypatch.setattr(pace, "effective_sms", lambda device: 0)
    model = with_own_layers(WAN) if layers == "another pack's" else None
    workflow = wan(FAST, metered, model=model, frames=4, side=32, cfg=1.0)
    rig.stock(workflow, fresh=True)
    stock = PEAKS[-1]
    rig.follows(workflow)
    assert PEAKS[-1] <= 1.05 * stock
