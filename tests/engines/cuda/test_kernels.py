"""Each kernel against its torch reference: on the GPU if there is one, else through Triton's interpreter."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from onediff_comfy.engines.cuda import constants, fused
from onediff_comfy.engines.cuda.kernels import KERNELS, launch
from onediff_comfy.graph.tree import tensors_in
from onediff_comfy.register_comfy import gguf
from onediff_comfy.runner.cli import kernel_check
from support.kernel_cases import cases, fp8_cases, two_level_cases
from support.launches import imitate, make_kernels_runnable

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 2e-5}
ONLY_HALF = (fused.grouped_linear, fused.attention, fused.wide_attention)


@pytest.fixture(autouse=True)
def runnable(monkeypatch):
    make_kernels_runnable(monkeypatch)
    if launch.hopper_sms():  # With so few SMs, each gets several tiles.
        imitate(monkeypatch, 90)


def tensors(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def assert_matches(result, reference_op, args, dtype, at_least=0):
    exact = tree_map_only(torch.Tensor, lambda a: a.double() if a.is_floating_point() else a, args)
    for ours, reference in zip(tensors(result), tensors(reference_op(*exact)), strict=True):
        assert (ours.shape, ours.dtype) == (reference.shape, dtype)
        assert (ours.double() - reference).norm() <= max(at_least, TOLERANCE[dtype]) * reference.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cases(torch.float32, "cpu"))
def test_kernel_matches_torch(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    reference_op, args = cases(dtype, DEVICE)[name]
    before = [a.clone() for a in tensors_in(args)]
    if reference_op in ONLY_HALF and dtype == torch.float32:
        with pytest.raises(fused.Unfit):
            KERNELS[reference_op](*args)
        return
    # On the flat area, one step of float32 at the mean is already 2e-4 of the deviation.
    assert_matches(KERNELS[reference_op](*args), reference_op, args, dtype, at_least=1e-3 if "flat" in name else 0)
    assert all(map(torch.equal, before, tensors_in(args)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "copied"), [((2, 3), 1040), ((2, 3), 0), ((3,), 0)])
def test_an_activation_in_place_writes_only_its_own_channels(shape, copied, dtype):
    whole = torch.randn(*shape, 3400).to(DEVICE, dtype)
    before = torch.randn(*shape, copied).to(whole) if copied else None
    first, out = whole.clone(), whole[..., 1104 - copied : 2248]
    result = KERNELS[fused.activate](before, whole[..., 1104:2248], "silu", whole[..., 2248:3392], out)
    assert_matches(result, fused.activate, (before, first[..., 1104:2248], "silu", first[..., 2248:3392]), dtype)
    first[..., 1104 - copied : 2248] = result
    assert result.data_ptr() == out.data_ptr() and torch.equal(whole, first)


def test_every_kernel_has_a_case():
    every = [*cases(torch.float32, "cpu").values(), *fp8_cases(torch.float16, "cpu").values()]
    every += two_level_cases("cpu", torch.bfloat16).values()
    elsewhere = {gguf.produce_weight, fused.convolve_chain, fused.window_attention}  # They have files of their own.
    assert {reference_op for reference_op, _ in every} == KERNELS.keys() - elsewhere


@pytest.mark.parametrize("as_ada", [False, True], ids=["hopper", "ada"])
@pytest.mark.parametrize("name", fp8_cases(torch.float16, "cpu"))
def test_fp8_kernel_matches_torch(name, as_ada, monkeypatch):
    if as_ada:
        imitate(monkeypatch, 89)
    reference_op, args = fp8_cases(torch.float16, DEVICE)[name]
    if DEVICE == "cpu" and (reference_op is fused.linear_fp8 or as_ada):
        pytest.skip("cuBLAS needs a GPU")
    for ours, reference in zip(tensors(KERNELS[reference_op](*args)), tensors(reference_op(*args)), strict=True):
        assert ours.dtype == reference.dtype
        if ours.ndim == 1:
            ours, reference = ours.max(), reference.max()
        # Values near a boundary round either way, and the interpreter does not round to nearest.
        tolerance = (1e-2 if DEVICE == "cuda" else 0.15) if ours.dtype == fused.FP8 else 5e-3
        assert (ours.float() - reference.float()).norm() <= tolerance * reference.float().norm()


def test_doctor_passes_correct_kernels_and_names_a_wrong_one(monkeypatch):
    every = kernel_check.cases(torch.device(DEVICE))
    few = [case for case in every if case[0] in (fused.geglu, fused.add_bias) and case[1].dtype == torch.float16]
    monkeypatch.setattr(kernel_check, "cases", lambda device: few)
    assert kernel_check.check_kernels(DEVICE) == (2, [])
    monkeypatch.setitem(KERNELS, fused.geglu, lambda x: 1.01 * fused.geglu(x))
    monkeypatch.setitem(KERNELS, fused.add_bias, lambda x, *rest: x * torch.nan)
    assert [fault.partition(" is ")[0] for fault in kernel_check.check_kernels(DEVICE)[1]] == [
        "add_bias on float16 of shape (2, 80, 5, 7)",
        "geglu on float16 of shape (2, 3, 2400)",
    ]


def test_linear_geglu_uses_cublas_on_cards_other_than_hopper(monkeypatch):
    imitate(monkeypatch, 86)
    reference_op, args = cases(torch.float16, DEVICE)["GEMM and geglu"]
    assert_matches(KERNELS[reference_op](*args), reference_op, args, torch.float16)


def test_gelu_is_the_exact_one_not_the_tanh():
    gate = torch.linspace(-9, 9, 4000, device=DEVICE)
    ours = KERNELS[fused.geglu](torch.cat([torch.ones_like(gate), gate])[None])[0]
    assert (ours - torch.nn.functional.gelu(gate.double())).abs().max() < 2e-6
    assert (ours - torch.nn.functional.gelu(gate, approximate="tanh")).abs().max() > 1e-4


@pytest.mark.gpu
def test_offsets_do_not_overflow_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB of free VRAM")
    small = torch.randn(1, 128, 2112, 2048, dtype=torch.float16, device="cuda")
    one, weight = torch.ones_like(small[0, :, 0, 0]), small.new_zeros(128, 128, 3, 3)
    weight[:, :, 1, 1] = torch.eye(128)
    large = KERNELS[fused.upsample_convolve](small, None, weight, constants.quarters(weight), one * 0)
    assert large.numel() > 2**31
    assert torch.equal(large[:, :, -1, ::2], small[:, :, -1])
    assert torch.equal(KERNELS[fused.add_bias](large, one, None, None)[:, :, -1], large[:, :, -1] + 1)
    normal = KERNELS[fused.norm_groups](large, None, None, 32, one, one * 0, 1e-5, False)
    torch.testing.assert_close(normal[:, :, -1], large[:, :, -1], atol=2e-2, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("generation", [75, 86, 89, None], ids=["RTX 20", "RTX 30", "RTX 40", "this card"])
def test_every_build_that_this_card_can_run_agrees_with_torch(generation, monkeypatch):
    monkeypatch.undo()
    if generation:
        if generation > launch.card().generation:
            pytest.skip("this card is older")
        imitate(monkeypatch, generation)
    calls, faults = kernel_check.check_kernels(torch.device("cuda"))
    assert calls > 80 and not faults


def test_fp32_rows_need_only_fill_16_bytes():
    args = *torch.randn(2, 3, 180, device=DEVICE), *torch.randn(2, 180, device=DEVICE), 1e-5
    assert_matches(KERNELS[fused.norm_rows](*args), fused.norm_rows, args, torch.float32)
    with pytest.raises(fused.Unfit):
        KERNELS[fused.norm_rows](*(each.half() for each in args[:4]), 1e-5)
