import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys

import numpy
import pytest
import torch
from safetensors.torch import save_file

from onediff_comfy.deploy import backends
from onediff_comfy.host.models import vae
from onediff_comfy.runner.bench import exchange, side
from onediff_comfy.runner.bench.timing import Timing
from onediff_comfy.runner.cli import bench, main
from onediff_comfy.runner.errors import RunnerError
from onediff_comfy.runner.locate import PACK
from support.absent import NOT_IN_COMFYUI, without
from support.engines import make_cuda_runnable
from support.rig import tolerance, vae_dtype

UNET, VAE = "model.diffusion_model.input_blocks.0.0.weight", "first_stage_model.decoder.conv_in.weight"


@pytest.fixture
def checkpoints(comfyui, monkeypatch, tmp_path):
    """Replaces the user's checkpoint folder with an empty one."""
    import folder_paths

    for kind in ("checkpoints", "loras"):
        (tmp_path / kind).mkdir()
        extensions = folder_paths.supported_pt_extensions
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(tmp_path / kind)], extensions))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path / "checkpoints"


@pytest.fixture
def run_bench(comfyui, checkpoints, monkeypatch, capsys):
    """Runs the command with both sides in the ComfyUI that the tests share, on the cuda engine."""
    make_cuda_runnable(monkeypatch)
    monkeypatch.setattr(backends.ENGINES["oneflow"], "why_unavailable", lambda device, dtype: "it is slow to build")
    monkeypatch.setattr(side, "shrink_for", lambda checkpoint: 8)
    monkeypatch.setattr(comfyui, "object_info", functools.cache(comfyui.object_info))  # It is slower than a tiny run.

    def in_this_process(options, who, checkpoint):
        comfyui.free_memory()
        return side.measure(comfyui, checkpoint, ours=who == "ours")

    monkeypatch.setattr(bench, "_in_own_process", in_this_process)
    return lambda *arguments: (main(["bench", *arguments]), capsys.readouterr().out)


def test_bench_times_the_users_checkpoint_and_compares_every_prompt(run_bench, comfyui, checkpoints, caplog):
    shutil.copy(comfyui.stand_in("tiny_sdxl.safetensors"), checkpoints / "my model.safetensors")

    status, out = run_bench("--json", "--checkpoint", "my model.safetensors")

    data = json.loads(out)
    assert status == 0 and (data["checkpoint"], data["stand_ins"]) == ("my model.safetensors", None)
    assert data["machine"]["torch"] == torch.__version__ and min(data["step_ms"].values()) > 0
    assert [queue["title"] for queue in data["queues"]] == ["First image", "New seed", "New size", "A LoRA"]
    for queue in data["queues"]:
        assert 0 < queue["error"]["latent"] < tolerance(vae_dtype()) and queue["error"]["picture"] < 0.05
        assert [line.partition(":")[0] for line in queue["status"]] == ["UNet on cuda", "VAE on cuda"]
    assert data["transformer"]["replayed"] and 0 <= data["transformer"]["error"]["latent"] < 0.05
    assert "lora key not loaded" not in caplog.text


@pytest.mark.parametrize("has_engine", [True, False])
def test_bench_prints_a_ratio_only_if_something_replayed(run_bench, monkeypatch, has_engine):
    if not has_engine:
        monkeypatch.setattr(backends.ENGINES["cuda"], "why_unavailable", lambda device, dtype: "there is no GPU")
    _, out = run_bench("--stand-ins", "tiny")
    ratios = [line.split("|")[4].strip() for line in out.splitlines() if line.startswith("|")][2:]
    assert len(ratios) == 6 and all(float(ratio) > 0 if has_engine else ratio == "both stock" for ratio in ratios)


def test_bench_fails_on_a_wrong_image_even_if_the_latents_agree(run_bench, monkeypatch):
    monkeypatch.setattr(vae, "stock_layout", torch.neg)
    status, out = run_bench("--stand-ins", "tiny")
    assert status == 1 and "do not give the same picture" in out


def test_bench_prefers_a_complete_sdxl_checkpoint_and_falls_back_to_a_stand_in(checkpoints):
    import folder_paths

    from onediff_comfy.runner.bench.checkpoint import choose

    def chosen_after_adding(name, *keys):
        save_file({key: torch.zeros(1) for key in keys}, checkpoints / name)
        folder_paths.filename_list_cache.clear()
        return choose(None, on_gpu=True)

    sdxl = "conditioner.embedders.1.model.ln_final.weight"
    (checkpoints / "broken.safetensors").write_text("half a download")
    assert chosen_after_adding("a flux.safetensors", "double_blocks.0.weight", VAE) == "full_sdxl.safetensors"
    assert chosen_after_adding("b no vae.safetensors", UNET, sdxl) == "full_sdxl.safetensors"
    assert chosen_after_adding("c sd15.safetensors", UNET, VAE, "cond_stage_model.weight") == "c sd15.safetensors"
    assert chosen_after_adding("d sdxl.safetensors", UNET, VAE, sdxl) == "d sdxl.safetensors"
    assert choose(None, on_gpu=False) == "tiny_sdxl.safetensors"
    with pytest.raises(RunnerError, match=r"no checkpoint sdxl\.safetensors\. ComfyUI has: a flux"):
        choose("sdxl.safetensors", on_gpu=True)
    for name in ("a flux.safetensors", "broken.safetensors"):
        with pytest.raises(RunnerError, match=f"{name} is not a safetensors checkpoint of SDXL"):
            choose(name, on_gpu=True)


def test_side_result_survives_save_and_load(tmp_path):
    latents = [numpy.array([[0.1, numpy.nan], [numpy.inf, 3]], numpy.float32).T, numpy.zeros(3, numpy.float32)]
    picture = numpy.arange(24, dtype=numpy.uint8).reshape(1, 3, 2, 4).transpose(0, 2, 3, 1)
    queue = Timing(1.5, 2.5, {"base": 1.0}, 3, ["größer"], latents, picture, frozenset(["UNet", "VAE"]))
    sent = side.Side({"GPU": None}, "模型.safetensors", [queue], Timing(4.0, 5.0, {}, 0, [], latents[::-1], None))

    assert exchange.load(tmp_path) is None
    exchange.save(sent, tmp_path)
    assert repr(exchange.load(tmp_path).transformer) == repr(sent.transformer)  # `repr` includes the arrays' dtypes.
    numpy.testing.assert_equal(dataclasses.asdict(exchange.load(tmp_path)), dataclasses.asdict(sent))


def test_a_side_that_cannot_start_gives_one_message(monkeypatch, capsys):
    monkeypatch.setenv("COMFYUI_ARGS", "--no-such-flag")
    assert main(["bench"]) == 1
    assert "--no-such-flag" in capsys.readouterr().err.splitlines()[-1]


def test_bench_from_a_clone_prints_a_table_that_says_what_ran_as_stock(tmp_path):
    environment = os.environ | {"PYTHONPATH": without(tmp_path, *NOT_IN_COMFYUI, "oneflow")}
    command = [sys.executable, PACK, "bench", "--stand-ins=tiny"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    rows = [line.split("|")[1].strip() for line in done.stdout.splitlines() if line.startswith("|")]
    assert rows[2:4] == ["A step, ms", "First image, s (wait)"] and "seeded weights" in done.stdout
    assert ("UNet on cuda: 100%" if torch.cuda.is_available() else "Model runs as stock because") in done.stdout
