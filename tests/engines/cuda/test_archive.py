"""Checks that the shipped kernels match their sources, are complete, and assemble for every target GPU."""

import contextlib
import itertools
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from onediff_comfy.engines.cuda import archive, constants, fused
from onediff_comfy.engines.cuda.kernels import KERNELS, launch
from onediff_comfy.runner.cli import kernel_check
from onediff_comfy.runner.locate import PACK
from support.launches import imitate, without_a_driver

SHARED_MEMORY = {75: 64 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
every_card = pytest.mark.parametrize("generation", SHARED_MEMORY)


def builds_for(generation):
    found = {variant: archive.build_for(variant, generation) for variant in archive.contents()["kernels"]}
    return {variant: build for variant, build in found.items() if build}


def assembled(build, card, file, option):
    ptxas = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas"
    file.write_text(build["ptx"])
    command = [ptxas, "--gpu-name", card, option, file, "-o", file.with_suffix(".cubin")]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_archive_was_built_from_these_sources():
    digest = runpy.run_path(str(PACK / "scripts/compile_kernels.py"))["digest"]()
    assert archive.contents()["digest"] == digest, "run scripts/kernels"


def test_the_archive_is_small_and_names_no_file():
    assert archive.FILE.stat().st_size < 2_000_000
    assert not any(".file" in build["ptx"] for build in builds_for(archive.HOPPER).values())


@pytest.mark.parametrize("generation, newest", [(75, 7.0), (86, 7.0), (89, 8.1), (90, 8.1)])
def test_the_ptx_version_suits_the_oldest_driver_of_each_card(generation, newest):
    for variant, build in builds_for(generation).items():
        version = float(re.search(r"\.version (\S+)", build["ptx"])[1])
        assert version <= (newest if "float8" in variant or generation == archive.HOPPER else 7.0), variant


@every_card
def test_ptxas_accepts_every_build_that_a_card_would_load(generation, tmp_path):
    card, builds = f"sm_{generation}" + "a" * (generation == archive.HOPPER), builds_for(generation)

    def assemble(number, build):
        return assembled(build, card, tmp_path / f"{number}.ptx", "--opt-level=1")

    with ThreadPoolExecutor(2) as pool:
        for (variant, build), done in zip(
            builds.items(), pool.map(assemble, itertools.count(), builds.values()), strict=True
        ):
            assert done.returncode == 0, (variant, done.stderr)
            assert build["shared_memory"] <= SHARED_MEMORY[generation], variant
    kernels = {variant.partition(" ")[0] for variant in builds}
    assert {"add_bias", "group_moments", "group_affine", "group_apply", "norm_rows", "geglu", "interleave"} <= kernels
    assert {"modulate", "activate", "join_heads", "norm_channels"} <= kernels
    assert ("attention_fp16" in kernels) == ("grouped_linear" in kernels) == (generation >= 80)
    assert ("linear_geglu" in kernels) == ("long_attention" in kernels) == (generation == archive.HOPPER)
    assert ("quantize" in kernels) == (generation >= 89)


@every_card
def test_doctor_launches_exactly_the_variants_shipped_for_a_card(generation, set_matmul, monkeypatch):
    shipped = builds_for(generation).keys()
    imitate(monkeypatch, generation)
    launched = without_a_driver(monkeypatch)
    for fast in (False, True):
        set_matmul("allow_fp16_accumulation", fast)
        for reference_op, *args in kernel_check.cases(torch.device("cpu")):
            kernel_check.run_candidates(reference_op, args)
    kernel_check.check_checksum(torch.device("cpu"))
    kernel_check.check_dequantize(torch.device("cpu"))
    assert launched == shipped


@pytest.mark.parametrize("generation", [86, 120])
def test_no_kernel_that_accumulates_in_fp16_spills(generation, tmp_path):
    kernels = ("two_level", "attention_fp16")
    builds = {
        variant: build
        for variant, build in builds_for(generation).items()
        if variant.startswith(kernels) or "IN_HALF=True" in variant
    }
    assert len(builds) == 32
    for variant, build in builds.items():
        assert "f16.f16.f16.f16" in build["ptx"], variant
        done = assembled(build, f"sm_{generation}", tmp_path / "kernel.ptx", "--verbose")
        assert " 0 bytes spill stores" in done.stderr, variant


def calls_of_width(width, dtype):
    """Yields (maximum supported width, operation, *arguments) for every form of call that a pass can emit."""

    def blank(*shape):
        return torch.empty(shape, dtype=dtype)

    x, row, image, vector = blank(1, 2, width), blank(width), blank(1, width, 1, 2), blank(1, 1, width)
    yield None, fused.add_bias, image, row, image, row
    yield None, fused.sigmoid_gate, image, image, 0.5
    yield 8192, fused.norm_groups, image, row, None, 8, row, row, 1e-5, True
    yield 2048, fused.norm_channels, image, None, row, 1.0, 1e-5, True
    yield 8192, fused.norm_rows, x, x, row, row, 1e-5
    yield None, fused.geglu, blank(2, 2 * width)
    for before, kind, factor in itertools.product((None, x), ("silu", "gelu"), (None, x)):
        yield None, fused.activate, before, x, kind, factor
    update, modulation = fused.Update(x, vector, row), fused.Modulation(False, row, 1e-6, 1.0, vector, None)
    for parts in ((update, modulation), (update, None), (None, modulation)):
        yield 8192, fused.modulate, x, *parts
    if dtype != torch.float32 and launch.card().generation >= 89:
        yield 8192, fused.norm_rows_fp8, x, None, row, row, 1e-5, torch.ones(())
        yield None, fused.quantize, x, torch.ones(2)
    if width <= 320:
        heads, weight = blank(1, 2, 2, width), blank(width, 8, 3, 3).zero_()
        for table in (None, *launch.HALF, torch.float32, torch.float64):
            rotations = table and torch.empty(1, 2, 1, width // 2, 2, 2, dtype=table)
            yield 256, fused.join_heads, [fused.Heads(heads, row)], 1, rotations
        yield 256 * launch.has_fast_dot(dtype), fused.attention, *[heads.transpose(1, 2)] * 3, None
        yield (
            None,
            fused.upsample_convolve,
            blank(1, 8, 1, 1).zero_(),
            None,
            weight,
            constants.quarters(weight.float()).to(dtype),
            row,
        )


@every_card
def test_every_type_and_width_has_a_build(generation, monkeypatch):
    """A missing build raises `LookupError`. Only an odd width, or one past the kernel's limit, is left to torch."""
    imitate(monkeypatch, generation)
    without_a_driver(monkeypatch)
    edges = [2**power + step for power in range(9, 14) for step in (-8, 0, 8)]
    for dtype in (torch.float16, torch.float32, *[torch.bfloat16] * (generation >= 80)):
        for width in (*range(8, 328, 8), *edges, 36, 1284):
            for widest, reference_op, *args in calls_of_width(width, dtype):
                fits = width % 8 == 0 and (widest is None or width <= widest)
                with contextlib.nullcontext() if fits else contextlib.suppress(fused.Unfit):
                    KERNELS[reference_op](*args)


def test_a_tensor_that_is_not_aligned_is_left_to_torch(monkeypatch):
    imitate(monkeypatch, 86)
    without_a_driver(monkeypatch)
    for x in (torch.empty(33)[1:], torch.empty(36)):
        with pytest.raises(fused.Unfit):
            KERNELS[fused.geglu](x)
