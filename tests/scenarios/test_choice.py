"""Engine selection, which branches of a workflow are sped up, and the status that the user sees."""

import logging

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.engines.cuda import executable
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.host.status import wording
from onediff_comfy.runner.errors import NodeError
from support.rig import vae_dtype
from support.workflows import FAST, checkpoint, control, fast_net, lora, node, patch, picture, sag, stock_net

PLAIN = picture(FAST)


@pytest.mark.parametrize("inplace", [True, False])
def test_a_branch_without_our_nodes_stays_stock(rig, inplace):
    """The stock branch samples after the sped-up one, in the same queue and on the same loaded models."""
    stock_branch = picture(controls=[control(stock_net())], seed=2)
    wanted = rig.stock(stock_branch, fresh=True)
    fast_branch = picture(patch("ModelSpeedup", inplace=inplace), controls=[control()])
    run = rig.ours(second_of(fast_branch, stock_branch))
    run.assert_all_in_graphs(rig.engine)
    assert run.unet.replays == 3 * run.unet.blocks and run.controlnet.replays <= 3 * run.controlnet.blocks
    assert torch.equal(run.value, wanted.value)


def second_of(first, second):
    """Returns `second` with a dependency on `first`, so that it runs later."""
    return node.KSampler(**second.inputs | {"latent_image": node.LatentMultiply(samples=first, multiplier=0.0)})


def test_a_stock_branch_may_repatch_the_shared_model(rig):
    def workflow(name):
        return picture(FAST, latent=picture(lora(name), latent=picture(FAST, seed=2), seed=3))

    rig.follows(workflow("conv"), workflow("a"))


def test_our_loaders_are_the_stock_ones_with_the_speedup(rig):
    loaded = node.OneDiffCheckpointLoaderSimple(
        ckpt_name="tiny_sdxl.safetensors", vae_speedup="enable", engine=rig.engine
    )
    net = node.OneDiffControlNetLoader(control_net_name="tiny_controlnet.safetensors", engine=rig.engine)
    run = rig.ours(node.VAEDecode(samples=picture(model=loaded, controls=[control(net)]), vae=loaded[2]))
    (same,) = rig.follows(everything("auto" if torch.cuda.is_available() else rig.engine), dtype=vae_dtype())
    assert torch.equal(run.value, same.value)
    assert [report.in_graphs for report in run.reports] == [report.blocks for report in same.reports]


def everything(engine):
    net = node.ControlnetSpeedup(control_net=stock_net(), engine=engine)
    latent = picture(patch("ModelSpeedup", engine=engine), controls=[control(net)])
    return node.VAEDecode(samples=latent, vae=node.VaeSpeedup(vae=checkpoint()[2], engine=engine))


@pytest.fixture
def refuse(monkeypatch):
    def install(*names):
        for name in names:
            monkeypatch.setattr(backends.ENGINES[name], "why_unavailable", lambda *_, name=name: f"install {name}")

    return install


@pytest.mark.every_engine
def test_auto_takes_the_engine_that_can_run(rig, refuse):
    refuse(*backends.ENGINES.keys() - {rig.engine})
    rig.follows(everything("auto"), dtype=vae_dtype())


def test_no_engine_gives_stock_and_the_reasons(rig, refuse, logged):
    refuse(*backends.ENGINES)
    run = rig.ours(everything("auto"))
    assert torch.equal(run.value, rig.stock(everything("auto"), fresh=True).value)
    assert len(run.statuses) == len(logged(logging.WARNING)) == 3
    for text in run.statuses:
        assert "runs as stock" in text and "install cuda" in text
        assert ("install oneflow" in text) != torch.cuda.is_available()


def test_auto_never_takes_oneflow_on_a_gpu(monkeypatch, refuse):
    for engine in backends.ENGINES.values():
        monkeypatch.setattr(engine, "why_unavailable", lambda *_: None)
        monkeypatch.setattr(engine, "require", lambda *_: None)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert backends.choose("auto", gpu, torch.float16).name == "cuda"
    assert backends.choose("auto", cpu, torch.float32).name == "oneflow"
    refuse("cuda")
    assert backends.choose("oneflow", gpu, torch.float16).name == "oneflow"
    with pytest.raises(Fallback, match=r"^the cuda engine cannot run: install cuda$"):
        backends.choose("auto", gpu, torch.float16)


@pytest.mark.parametrize("flag", ["disable_cuda_graphs", "disable_comfy_compiler"])
def test_without_cuda_graphs_nothing_is_captured_and_the_node_says_so(rig, monkeypatch, flag):
    from comfy.cli_args import args

    monkeypatch.setattr(args, flag, True, raising=False)
    monkeypatch.setattr(executable, "Capture", None)
    (run,) = rig.follows(everything("cuda"), dtype=vae_dtype())
    assert len(run.statuses) == 3 and all("CUDA graphs are switched off" in text for text in run.statuses)
    assert not any(report.joined for report in run.reports)
    shown = [text for r in run.reports for text in (wording.details(r, "")[0], r.line())]
    assert all(wording.headline(report, "").tone == "warning" for report in run.reports)
    assert all("without CUDA graphs" in text and "in graphs" not in text and "sped up" not in text for text in shown)


@pytest.mark.parametrize("workflow", [PLAIN, picture(controls=[control(fast_net())])], ids=["UNet", "ControlNet"])
@pytest.mark.every_engine
def test_a_named_engine_that_cannot_run_is_an_error(rig, refuse, workflow):
    refuse(rig.engine)
    with pytest.raises(NodeError, match=f"Speedup.*the {rig.engine} engine cannot run: install {rig.engine}"):
        rig.ours(workflow)


@pytest.mark.every_engine
def test_the_status_is_shown_on_every_run_and_logged_once(rig, logged):
    first, second = rig.follows(picture(FAST, sag()), picture(FAST, sag(), seed=2), thresholds=True)
    blocks = first.unet.blocks
    line = f"; {blocks}/{blocks} blocks in graphs, {{}} built; converted: SAG"
    assert first.recordings and line.format(first.recordings) in first.statuses[0] and "building" in first.statuses[0]
    assert line.format(0) in second.statuses[0] and "building" not in second.statuses[0]
    assert second.statuses[0].startswith(f"UNet on {rig.engine}: 100% of the work")
    assert len(logged()) == 1 and not logged(logging.WARNING)
