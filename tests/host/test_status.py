"""Tests the status's figures and wording. tests/browser checks how the page shows them."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from onediff_comfy.deploy.report import Report
from onediff_comfy.graph.fallback import Note, Reason
from onediff_comfy.host.models import sd_unet, sd_vae
from onediff_comfy.host.status import timing, wording
from onediff_comfy.runner.locate import PACK
from support.engines import make_cuda_runnable
from support.rig import Rig
from support.workflows import CUSTOM_NODES, FAST, checkpoint, control, custom_node, node, picture, stock_net

WORK = {"forward": (("a.big", 70), ("a.small", 5), ("b.conv", 25))}


@pytest.fixture
def rig(comfyui, monkeypatch):
    make_cuda_runnable(monkeypatch)
    return Rig(comfyui, "cuda")


@pytest.mark.parametrize(
    ("replayed", "fell_back", "stock_calls", "share"),
    [
        ({"a", "b"}, None, 0, "100%"),
        ({"b"}, {"a"}, 0, "25%"),
        ({"a", "b"}, {"a"}, 0, "25%"),
        ({"a.big", "b"}, {"a"}, 0, "95%"),
        ({"a"}, None, 0, "75%"),
        ({"a", "b"}, {"embedding"}, 0, "99%"),
        ({"a", "b"}, set(), 3, "25%"),
    ],
)
def test_the_share_counts_only_layers_and_calls_that_ran_in_graphs(replayed, fell_back, stock_calls, share):
    reasons = {} if fell_back is None else {Reason("of a test"): fell_back}
    report = Report("UNet", "cuda", replays=1, replayed=replayed, reasons=reasons, work=WORK, calls=4)
    report.stock_calls = stock_calls
    assert report.share() == f"{share} of the work sped up"


@pytest.mark.parametrize(
    ("changes", "verdict", "why"),
    [
        ({}, "Sped up", None),
        ({"notes": {"an internal remark"}}, "Sped up", None),
        ({"notes": {Note("DeepCache (lossy) is on")}}, "Sped up", "DeepCache (lossy) is on."),
        ({"notes": {Note("no room", "VRAM is short.", costs_speed=True)}}, "Partly sped up", "VRAM is short."),
        ({"called": {"a": ["big", "small"], "b": ["conv"]}}, "Partly sped up", "Its quantised, streamed or custom"),
        ({"replayed": {"b"}}, "Partly sped up", "OneDiff cannot speed up some of"),
        ({"reasons": {Reason("it hands out views"): {"b"}}}, "Partly sped up", "OneDiff cannot speed up some of"),
        ({"replayed": {"a.small"}}, "Not sped up", "OneDiff cannot speed up most of"),
        ({"replays": 0, "reasons": {Reason("x", summary="Do this."): set()}}, "Not sped up", "Do this."),
        ({"engine": "oneflow", "device": "cpu"}, "Not sped up", "OneFlow on a CPU is slower than stock."),
    ],
)
def test_headline_starts_with_the_verdict_and_internal_terms_appear_only_in_the_details(changes, verdict, why):
    report = replace(Report("UNet", "cuda", replays=1, replayed={"a", "b"}, work=WORK, step_seconds=[0.02]), **changes)
    headline, lines = wording.headline(report, "UNet in KSampler", 3.14), wording.explanation(report)
    assert headline.text == f"{verdict}: UNet in KSampler, which took 3.1 s (20 ms a step)"
    assert (headline.tone == "good") == (verdict == "Sped up")
    assert [line.text[: len(why or "")] for line in lines] == ([why] if why else [])
    details = " ".join(wording.details(report, "UNet")).lower()
    assert "%" in details and all(text.lower() in details for text in [*report.notes, *report.fallbacks])


def test_partly_replayed_blocks_are_counted_separately():
    report = Report("UNet", "cuda", replays=1, replayed={"a.big", "b.conv"}, reasons={Reason("x"): {"a", "b"}})
    assert report.block_counts() == "parts of 2/2 blocks in graphs, 0 built"
    report.replayed.add("c")
    assert report.block_counts() == "1/3 blocks and parts of 2 more in graphs, 0 built"


COUNTED = Counter()


@custom_node
def counted(vae):
    """Counts each layer's multiply-accumulates with forward hooks."""

    def count(name, layer, given, made):
        tensor = given[0] if getattr(layer, "transposed", False) else made
        COUNTED[name] += tensor.numel() * layer.weight[0].numel()

    for name, layer in vae.first_stage_model.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
            layer.register_forward_hook(partial(count, name))
    return vae


@pytest.mark.parametrize("name", ["ace_vae", "taesd"])
def test_work_share_of_a_discovered_vae_matches_its_counted_macs(rig, name):
    from zoo.nodes import NODES

    def decoded(step):
        samples = node.ZooLatent(name=name, size="tiny", shape=0)
        return node.VAEDecode(vae=step(vae=node.ZooVae(name=name, size="tiny")), samples=samples)

    CUSTOM_NODES.update(NODES)
    COUNTED.clear()
    report = rig.ours(decoded(node.VaeSpeedup)).vae
    rig.stock(decoded(counted), fresh=True)
    rig.comfyui.free_memory()
    ours = report.replayed.difference(*report.reasons.values())
    share = sum(n for path, n in COUNTED.items() if any(f"{path}.".startswith(f"{each}.") for each in ours))
    assert report.work_in_graphs == pytest.approx(share / COUNTED.total(), abs=0.05)
    assert sum(amount for _, amount in report.work["decode"]) == pytest.approx(COUNTED.total(), rel=0.2)


@pytest.mark.parametrize("method", ["forward", "decode", "encode"])
def test_per_layer_work_estimate_matches_torchs_flop_counter(comfyui, method):
    import nodes

    model, _, vae = nodes.CheckpointLoaderSimple().load_checkpoint("tiny_sdxl.safetensors")
    if method == "forward":
        family, root = sd_unet.unet(), model.model.diffusion_model.float()
        config = model.model.model_config.unet_config
        arguments = [torch.ones(1, 4, 16, 16), torch.ones(1), torch.ones(1, 1, config["context_dim"])]
        arguments.append(torch.ones(1, config["adm_in_channels"]))
    else:
        family, root = sd_vae.vae(), vae.first_stage_model.float()
        arguments = [torch.ones(1, 4, 4, 4) if method == "decode" else torch.ones(1, 3, 32, 32)]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        getattr(root.cpu(), method)(*arguments) if method != "forward" else root.cpu()(*arguments)
    counts = {name.partition(".")[2]: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    work = family.work(root, method)
    ratios = [counts[path if method == "forward" else path.partition(".")[2]] / amount for path, amount in work]
    assert len(ratios) > 20 and max(ratios) == pytest.approx(min(ratios))


@custom_node
def without_first_block(model):
    model = model.clone()
    model.add_object_patch("diffusion_model.input_blocks.1.0.forward", lambda x, emb: torch.tanh(x))
    return model


def test_replaced_block_reduces_the_work_share_and_the_status_names_its_source(rig):
    (run,) = rig.follows(picture(FAST, without_first_block), baseline=picture(), in_graphs=False)
    layers = dict(run.unet.work["forward"])
    lost = sum(amount for path, amount in layers.items() if path.startswith("input_blocks.1.0."))
    assert lost and run.unet.work_in_graphs == pytest.approx(1 - lost / sum(layers.values()))
    (problem,) = wording.explanation(run.unet)
    assert problem.text.startswith("Code from test_status.py runs part of this model")
    assert "from test_status.py" in wording.details(run.unet, "")[1]
    assert wording.headline(run.unet, "UNet").text.startswith("Partly sped up: UNet")
    rig.comfyui.free_memory()


@custom_node
def halved(model, slot):
    def halve(x, options):
        return x / 2

    model = model.clone()
    model.set_model_patch(halve, slot)
    return model


@pytest.mark.parametrize("slot", ["attn2_output_patch", "input_block_patch"])
def test_a_patch_that_runs_as_python_is_named_with_its_source(rig, slot):
    (run,) = rig.follows(picture(FAST, lambda model: halved(model=model, slot=slot)), baseline=picture())
    assert run.unet.as_dict()["opaque"] == ["halve"]
    assert wording.explanation(run.unet)[-1].text == "Code from test_status.py takes full effect, at its usual speed."


def test_steps_in_which_any_model_built_are_not_timed(monkeypatch):
    clock = iter([0, 10, 11, 31, 33])
    with monkeypatch.context() as patched:
        patched.setattr(timing.time, "perf_counter", lambda: next(clock))
        steps = timing.Steps(torch.device("cpu"))
        for builds in (True, True, False, True, False):
            if builds:
                timing.note_build()
            steps.note_step()
    assert steps.seconds() == [1, 2]
    assert Report("UNet", "cuda", step_seconds=[0.01, 0.01, 0.0655], build_seconds=3.14).times() == [
        "28.5 ms a step",
        "3.1 s building",
    ]


def test_only_a_run_that_builds_reports_build_time(rig):
    first, second = rig.follows(picture(FAST), picture(FAST, seed=2))
    assert first.unet.build_seconds > 0 == second.unet.build_seconds
    assert len(second.unet.step_seconds) == 2 and second.unet.calls >= 3


def test_a_booster_on_a_vae_or_a_controlnet_says_that_it_is_not_applied(rig):
    booster = node.OneDiffModelBooster(deepcache_booster=node.OneFlowDeepcacheBooster())
    net = node.ControlnetSpeedup(control_net=stock_net(), custom_booster=booster)
    vae = node.VaeSpeedup(vae=checkpoint()[2], custom_booster=booster)
    run = rig.ours(node.VAEDecode(samples=picture(controls=[control(net)], size=(64, 64), steps=1), vae=vae))
    assert all("DeepCache is not applied" in report.notes for report in (run.controlnet, run.vae))


@custom_node
def something_else():
    return object()


@pytest.mark.parametrize(
    ("speedup", "socket"), [("ModelSpeedup", "model"), ("VaeSpeedup", "vae"), ("ControlnetSpeedup", "control_net")]
)
def test_unknown_object_on_our_socket_passes_through_without_blaming_comfyui(rig, speedup, socket):
    run = rig.ours(getattr(node, speedup)(**{socket: something_else()}))
    assert type(run.value) is object and " is not " in run.statuses[0] and "lacks" not in run.statuses[0]


@pytest.mark.parametrize(
    ("files", "kind", "advice"),
    [
        (["custom_nodes/outer/a.py", "OURS/host/a.py", "custom_nodes/inner/b/c.py", "torch/d.py"], "", "pack inner."),
        (["custom_nodes/outer/a.py", "OURS/host/a.py", "comfy/ops.py"], "", "report this to onediff-comfy."),
        (["OURS/host/a.py"], "torch.OutOfMemoryError", "Use a smaller size or batch."),
        (["comfy/samplers.py"], "", "KSampler: no good."),
    ],
)
def test_a_failure_names_the_innermost_pack(tmp_path, files, kind, advice):
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "custom_nodes/ours").symlink_to(PACK)
    frames = [f'  File "{tmp_path / file.replace("OURS", "custom_nodes/ours")}", line 1, in f\n' for file in files]
    error = {"exception_message": "no good\nmore", "exception_type": kind, "traceback": frames}
    assert advice in wording.failure(error, "KSampler").text
