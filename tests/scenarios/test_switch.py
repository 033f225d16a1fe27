"""A prompt that runs without the switch runs with it, with the same picture and the same calls of other nodes."""

import pytest

from onediff_comfy.host import pace
from onediff_comfy.host.switch.rewrite import left_to_nodes
from onediff_comfy.runner.errors import NodeError
from support.adapters import draw
from support.meddling_with_objects import FIRST, SECOND, load, pack_node, switched
from support.rig import CALLS, distance, tolerance, unet_dtype, vae_dtype
from support.workflows import FAST, checkpoint, control, image, lora, node, picture, stock_net, text


class EqualsEverything(str):
    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False

    __hash__ = None


@pack_node(("MODEL", "VAE", "CONTROL_NET"))
def nothing():
    return None, None, None


@pack_node(("MODEL",), model="MODEL", optional={"m": "MODEL", "v": "VAE", "c": "CONTROL_NET"})
def expects_nothing(model, m, v, c):
    assert (m, v, c) == (None, None, None)
    return (model,)


@pack_node(("MODEL",), count="INT", members={"OUTPUT_IS_LIST": (True,)})
def several(count):
    return ([load(name)[0] for name in (FIRST, SECOND)[:count]],)


@pack_node(("MODEL",), model="MODEL", more="MODEL", members={"INPUT_IS_LIST": True})
def last(model, more):
    return ((model + more)[-1],)


@pack_node(("MODEL",))
def blocked():
    from comfy_execution.graph_utils import ExecutionBlocker

    return (ExecutionBlocker(None),)


LAZY = ("MODEL", {"lazy": True})


@pack_node(("MODEL",), a=LAZY, b=LAZY, members={"check_lazy_status": lambda self, a, b: [] if a else ["a"]})
def lazy(a, b):
    return (a,)


@pack_node(("PIPE",), model="MODEL")
def to_pipe(model):
    return ({"model": model},)


@pack_node(("PIPE",), file="STRING")
def pipe_loader(file):
    import comfy.model_patcher

    model, clip, vae = load(file)
    pipe = {"settings": {"file": file}, "parts": (clip, [vae]), "model": model, "again": model}
    if not hasattr(comfy.model_patcher, "PromptModelTracker"):  # Stock 0.33 itself overflows its stack on a cycle.
        pipe["itself"] = pipe
    return (pipe,)


@pack_node((EqualsEverything("*"),), file="STRING")
def tuple_loader(file):
    return (load(file),)


@pack_node(("STRING",), text="STRING")
def file_name(text):
    return (text,)


def as_model(held):
    """Extracts the model from a pipe, so that it passes through no MODEL socket, as in a sampler that takes a pipe."""
    assert not isinstance(held, dict) or held.get("again", held["model"]) is held["model"]
    return (held["model"] if isinstance(held, dict) else held[0],)


opened = pack_node((EqualsEverything("*"),), held=EqualsEverything("*"))(as_model)


@pack_node(("MODEL",), pipe="PIPE")
def from_pipe(pipe):
    return (pipe["model"],)


@pack_node(("MODEL",), model=("MODEL", {"rawLink": True}))
def expanding(model):
    from comfy_execution.graph_utils import GraphBuilder

    graph = GraphBuilder()
    made = graph.node("LoraLoaderModelOnly", model=model, lora_name="a.safetensors", strength_model=1.0)
    return {"result": (made.out(0),), "expand": graph.finalize()}


@pack_node(("MODEL",), model="MODEL", hidden={"prompt": "PROMPT", "me": "UNIQUE_ID"})
def reads_the_prompt(model, prompt, me):
    CALLS.append((prompt[prompt[me]["inputs"]["model"][0]]["inputs"]["ckpt_name"], sorted(prompt)))
    prompt["KSampler"]["inputs"]["seed"] = 5
    return (model,)


@pack_node(
    ("MODEL",),
    model="MODEL",
    members={"VALIDATE_INPUTS": classmethod(lambda cls, input_types: input_types == {"model": "MODEL"})},
)
def checks_types(model):
    return (model,)


@pack_node(("MODEL",), model="MODEL")
def reloads(model):
    """Loads another checkpoint by itself, as an XY plot node does."""
    return load(SECOND)[:1]


CASES = {
    "a node that loads its own": reloads(model=checkpoint()),
    "no model": expects_nothing(model=checkpoint(), m=nothing()[0], v=nothing()[1], c=nothing()[2]),
    "a list": last(model=checkpoint(), more=several(count=2)),
    "an empty list": last(model=checkpoint(), more=several(count=0)),
    "a lazy input": lazy(a=checkpoint(), b=blocked()),
    "into a pipe and out": from_pipe(pipe=to_pipe(model=lora("a")(checkpoint()))),
    "a loader's pipe": opened(held=pipe_loader(file=FIRST)),
    "a loader's pipe, then a socket": from_pipe(pipe=pipe_loader(file=FIRST)),
    "a loader that is handed its file": opened(held=pipe_loader(file=file_name(text=FIRST))),
    "a loader's tuple": opened(held=tuple_loader(file=FIRST)),
    "an expansion": expanding(model=checkpoint()),
    "a reader of the prompt": reads_the_prompt(model=checkpoint()),
    "a check of types": checks_types(model=checkpoint()),
    "a merge": node.ModelMergeSimple(model1=checkpoint(), model2=checkpoint("sdxl_b"), ratio=0.5),
}


@pytest.mark.parametrize("case", CASES)
def test_the_switch_changes_nothing_but_the_speed(rig, case):
    for name in (FIRST, SECOND):
        rig.comfyui.stand_in(name)
    prompt, output = rig._prompt(picture(model=CASES[case], size=(32, 32), steps=1), None)
    runs = []
    for variant in (prompt, switched(rig, prompt)):
        rig.comfyui.free_memory()
        runs.append(rig._run(variant, output))
    stock, ours = runs
    assert distance(ours.value, stock.value) <= tolerance(unet_dtype())
    assert sorted(map(str, ours.calls)) == sorted(map(str, stock.calls))
    assert not stock.reports and ours.unet.replays and not ours.unet.fallbacks


def both(rig, workflow, left=None, engine=None):
    prompt, output = rig._prompt(workflow, engine)
    return rig._run(switched(rig, prompt, left), output), rig.stock(workflow)


def small(*chain, **settings):
    return picture(*chain, size=(32, 32), steps=1, **settings)


@pytest.mark.every_engine
def test_the_switch_reaches_chained_controlnets_and_a_control_lora(rig):
    nets = stock_net(), stock_net("tiny_controlnet_b"), stock_net("control_lora")
    ours, stock = both(rig, small(controls=[control(net) for net in nets]))
    assert (
        distance(ours.value, stock.value) <= tolerance(unet_dtype()) < distance(stock.value, rig.stock(small()).value)
    )
    assert sorted(report.model for report in ours.reports if report.replays) == [*["ControlNet"] * 3, "UNet"]


def test_the_switch_reaches_tiled_coding_and_an_upscaler(rig, monkeypatch):
    monkeypatch.setattr(pace, "is_small", lambda x: False)
    vae, model = checkpoint()[2], node.UpscaleModelLoader(model_name="tiny_upscaler_x4.safetensors")
    larger = node.ImageUpscaleWithModel(upscale_model=model, image=image((24, 24)))
    latent = node.VAEEncodeTiled(pixels=larger, vae=vae, tile_size=64, overlap=0)
    ours, stock = both(rig, node.VAEDecodeTiled(samples=latent, vae=vae, tile_size=64, overlap=0))
    assert distance(ours.value, stock.value) <= tolerance(vae_dtype())
    assert [report.model for report in ours.reports if report.replays] == ["Upscaler", "VAE", "VAE"]


def test_a_second_switched_prompt_builds_nothing_under_dynamic_vram(rig, dynamic):
    for seed, chain in enumerate([[], [lora("a")]]):
        latent = picture(*chain, controls=[control(stock_net())], size=(32, 32), seed=seed)
        ours, stock = both(rig, node.VAEDecode(samples=latent, vae=checkpoint()[2]))
        assert distance(ours.value, stock.value) <= tolerance(vae_dtype())
        assert len(ours.reports) == 3 and all(report.replays and not report.fallbacks for report in ours.reports)
    assert ours.recordings == 0 and ours.unet.joined


@pack_node(("LATENT",), seed="INT")
def expands_into_a_sampler(seed):
    from comfy_execution.graph_utils import GraphBuilder

    graph = GraphBuilder()
    return {"result": (graph.node("Test_switch_does_it_all", seed=seed).out(0),), "expand": graph.finalize()}


def test_a_kind_of_model_that_is_left_to_a_node_runs_as_wired_and_the_rest_is_sped_up(rig):
    latent = small(latent=small(FAST), seed=2)
    ours, _ = both(rig, node.VAEDecode(samples=latent, vae=checkpoint()[2]), {"MODEL": "Mine #4"}, rig.engine)
    wired, other, vae = ours.reports
    assert wired.replays and vae.replays and not other.replays and "Mine #4" in other.line()


@pack_node(("LATENT",), seed="INT")
def does_it_all(seed):
    import nodes

    model, clip, _ = load()
    (words,) = nodes.CLIPTextEncode().encode(clip, "a house")
    return nodes.common_ksampler(
        model, seed, 1, 1.0, "euler", "simple", words, words, {"samples": draw("x", 1, 4, 4, 4)}
    )


@pytest.mark.parametrize("sampler", ["KSampler", "Test_switch_does_it_all", "Test_switch_expands_into_a_sampler"])
def test_comfyui_reuses_loaders_but_no_picture_from_the_other_position_of_the_switch(rig, sampler):
    rig.comfyui.stand_in(FIRST)
    rig.comfyui.free_memory()
    prompt, output = rig._prompt(small() if sampler == "KSampler" else getattr(node, sampler)(seed=1), None)
    on = switched(rig, prompt)
    runs = [rig.comfyui.run(each) for each in (on, on, prompt, prompt, on)]
    executed = [set(run.node_seconds) for run in runs]
    assert executed[1:] == [set(), {sampler, output}, set(), {sampler, output}]
    assert [bool(run.reports) for run in runs] == [True, False, False, False, True]
    rig.comfyui.free_memory()
    assert runs[2].output(output).equal(rig.comfyui.run(prompt).output(output))


@pack_node(("VAE",), vae="VAE")
def replaces_decode_for_good(vae):
    decode = type(vae).decode
    type(vae).decode = lambda *args, **kwargs: 1 - decode(*args, **kwargs)
    return (vae,)


def test_what_a_pack_replaces_in_comfyui_during_a_switched_prompt_stays_and_is_stock_afterwards(rig, monkeypatch):
    import comfy.sd

    plain = node.VAEDecode(samples=small(), vae=checkpoint()[2])
    before, methods = rig.stock(plain, fresh=True), dict(vars(comfy.sd.VAE))
    monkeypatch.setattr(comfy.sd.VAE, "decode", comfy.sd.VAE.decode)
    prompt, output = rig._prompt(
        node.VAEDecode(samples=small(), vae=replaces_decode_for_good(vae=checkpoint()[2])), None
    )
    ours, after = rig._run(switched(rig, prompt), output), rig.stock(plain, fresh=True)
    assert ours.vae.replays and distance(ours.value, 1 - before.value) <= tolerance(vae_dtype())
    assert not after.reports and after.value.equal(1 - before.value)
    assert [name for name, method in vars(comfy.sd.VAE).items() if method is not methods.get(name)] == ["decode"]


@pack_node(("LATENT",), model="MODEL", vae="VAE", words="CONDITIONING")
def with_previews(model, vae, words):
    import comfy.sample

    noise = draw("x", 1, 4, 4, 4)
    preview = lambda step, denoised, *_: CALLS.append(vae.decode(denoised).shape)  # noqa: E731
    return (
        {
            "samples": comfy.sample.sample(
                model, noise, 1, 1.0, "euler", "simple", words, words, noise, callback=preview
            )
        },
    )


def test_the_vae_of_a_preview_is_left_alone(rig):
    ours, stock = both(rig, with_previews(model=checkpoint(), vae=checkpoint()[2], words=text("a house")))
    assert len(ours.calls) == 2 and ours.calls == stock.calls
    assert [report.model for report in ours.reports] == ["UNet"]


@pack_node(("LATENT",), model="MODEL")
def own_loop(model):
    import comfy.utils

    comfy.utils.ProgressBar(1).update(1)
    return ({"samples": draw("x", 1, 4, 4, 4)},)


def test_a_sampler_with_a_loop_of_its_own_is_reported(rig):
    ours, stock = both(rig, own_loop(model=checkpoint()))
    assert not stock.reports and not ours.unet.replays and "does not sample through ComfyUI's" in ours.unet.line()


def test_a_wrong_link_is_still_refused_by_name(rig):
    prompt, output = rig._prompt(picture(model=checkpoint()[2]), None)
    with pytest.raises(NodeError, match=r"KSampler.*mismatch"):
        rig._run(switched(rig, prompt), output)


def test_a_speed_up_node_keeps_its_kind_of_model_from_the_switch_if_it_is_wired_or_bypassed(comfyui):
    def wired(kind, is_read=True):
        show = {"class_type": "PreviewAny", "inputs": {"source": ["1", 0] if is_read else "text"}}
        return left_to_nodes({"1": {"class_type": kind, "inputs": {}}, "2": show}, {}, comfyui.our_nodes)

    def in_a_subgraph(outer, inner):
        subgraph = {"id": "uuid", "nodes": [{"id": 3, "type": "VaeSpeedup", "mode": inner}]}
        workflow = {"nodes": [{"type": "uuid", "mode": outer}], "definitions": {"subgraphs": [subgraph]}}
        return left_to_nodes({}, workflow, comfyui.our_nodes)

    assert wired("VaeSpeedup") == {"VAE": "VaeSpeedup #1"} and not wired("ModelSpeedup", is_read=False)
    assert wired("OneDiffCheckpointLoaderSimple").keys() == {"MODEL", "VAE"}
    assert not any(map(wired, ("ShowImageDiff", "BatchSizePatcher", "CheckpointLoaderSimple")))
    assert in_a_subgraph(0, 4) == in_a_subgraph(4, 0) == {"VAE": "VAE Speedup #3, which is bypassed or muted"}
    assert not in_a_subgraph(0, 0)
