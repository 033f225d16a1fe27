"""The two-level kernels and their pass: on the GPU if there is one, else through Triton's interpreter."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from onediff_comfy.engines.cuda import choice, fused
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.engines.cuda.kernels import KERNELS, launch
from onediff_comfy.engines.cuda.passes import fuse, two_level
from onediff_comfy.engines.cuda.passes.activations import activate_in_place
from onediff_comfy.engines.cuda.streamed import TunedLinears
from onediff_comfy.graph.effects import name_of
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from onediff_comfy.graph.tree import Constant, flatten, tensors_in
from support.blocks import DEVICE, Transformer, deployed, distance
from support.kernel_cases import two_level_cases
from support.launches import imitate, make_kernels_runnable

CASES = two_level_cases("cpu")
CONVOLUTIONS = [name for name in CASES if "convolution" in name]
BF16_ROUNDING = 1.8e-3 if DEVICE == "cuda" else 3.6e-3
"""The error of rounding the exact result to bf16 is 1.66e-3. Triton's interpreter truncates, which doubles it."""


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Imitates an RTX 30, and returns the list of (kernel name, settings) of each launch."""
    make_kernels_runnable(monkeypatch)
    imitate(monkeypatch, 86)
    torch.manual_seed(0)
    launches, real = [], launch.Kernel.__call__

    def call(kernel, *args, **settings):
        real(kernel, *args, **settings)
        launches.append((kernel.name, settings))

    monkeypatch.setattr(launch.Kernel, "__call__", call)
    return launches


def error_of(reference_op, *args):
    exact = reference_op(*tree_map_only(torch.Tensor, torch.Tensor.double, args))
    pairs = list(zip(tensors_in(KERNELS[reference_op](*args, wide=True)), tensors_in(exact), strict=True))
    assert all(ours.shape == wanted.shape and ours.dtype == tensors_in(args)[0].dtype for ours, wanted in pairs)
    return torch.tensor([distance(*pair) for pair in pairs]).max()


def draw(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_torch(name, launched):
    reference_op, args = two_level_cases(DEVICE)[name]
    before = [tensor.clone() for tensor in tensors_in(args)]
    assert error_of(reference_op, *args) < 1e-3
    assert all(map(torch.equal, before, tensors_in(args)))
    ((kernel, settings),) = launched
    assert kernel.startswith("two_level") and not settings.get("ONE_RUN")
    assert name.endswith("in whole tiles") == (settings["BLOCK_N"] == 128)


@pytest.mark.parametrize("name", two_level_cases("cpu", torch.bfloat16))
def test_bf16_goes_through_fp16_a_band_at_a_time(name, launched, monkeypatch):
    monkeypatch.setattr(launch, "SCRATCH", 40_000)
    reference_op, args = two_level_cases(DEVICE, torch.bfloat16)[name]
    before = [tensor.clone() for tensor in tensors_in(args)]
    assert error_of(reference_op, *args) < BF16_ROUNDING
    assert all(map(torch.equal, before, tensors_in(args)))
    assert any(kernel.startswith("two_level") for kernel, _ in launched)


@pytest.mark.parametrize("outlier", [1e-20, 1e2, 1e6, 1e20])
@pytest.mark.parametrize("name", ["GEMM", "convolution in whole tiles"])
def test_bf16_far_outside_the_range_of_fp16(name, outlier):
    reference_op, (x, weight, *rest) = two_level_cases(DEVICE, torch.bfloat16)[name]
    x.movedim(-1 if name == "GEMM" else 1, 0)[[3, 40]] *= 1e4
    assert error_of(reference_op, x * outlier, weight * 1e-7, *rest) < BF16_ROUNDING


def test_a_small_token_keeps_its_precision_beside_a_huge_one():
    x, weight = draw(384, 128).bfloat16(), draw(64, 128).bfloat16()
    x[0] *= 1e12
    x[1] = 0
    found, wanted = KERNELS[fused.two_level_linear](x, weight, None, None), F.linear(x.double(), weight.double())
    assert distance(found[2:], wanted[2:]) < BF16_ROUNDING and not found[1].any()


@pytest.mark.parametrize("wins", [True, False])
def test_a_layer_that_fetches_its_own_weight_gets_our_gemm_where_it_wins(wins, launched):
    class Streamed(nn.Linear):
        def forward(self, x):
            return F.linear(x, 2 * self.weight.to(x), self.bias.to(x))

    layer, x = Streamed(128, 64).requires_grad_(False), draw(2, 200, 128).bfloat16()
    form, tensors = flatten(((x,), {}))
    (found,) = TunedLinears(lambda shape: wins, KERNELS[fused.two_level_linear]).call_layer(
        layer, Constant(form), *tensors
    )
    assert distance(found, layer(x.double())) < 2 * BF16_ROUNDING
    assert ("two_level_linear" in dict(launched)) == wins


def test_tiles_are_narrow_unless_the_autotuner_chose_wide_ones(launched):
    reference_op, args = two_level_cases(DEVICE)["GEMM in whole tiles"]
    assert torch.equal(KERNELS[reference_op](*args), KERNELS[reference_op](*args, wide=True))
    assert [settings["BLOCK_N"] for _, settings in launched] == [64, 128]


@pytest.mark.parametrize("name", CONVOLUTIONS[:2])
def test_under_fast_a_convolution_accumulates_in_fp16_throughout(name, launched, set_matmul):
    set_matmul("allow_fp16_accumulation", True)
    reference_op, args = two_level_cases(DEVICE)[name]
    assert error_of(reference_op, *args) < 3e-3
    assert [settings["ONE_RUN"] for _, settings in launched] == [True]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["GEMM", "convolution", "convolution under fast"])
def test_a_partial_sum_that_overflows_fp16_still_gives_a_finite_result(form, set_matmul):
    """In one row, the first K-tile sums to 128,000 and the second cancels it."""
    set_matmul("allow_fp16_accumulation", "fast" in form)
    x, weight = draw(384, 128), torch.full((16, 128), 10.0).to(DEVICE, torch.float16)
    x[200, :64], x[200, 64:] = 200, -199
    assert (x[200, :64] * weight[0, :64]).sum().isinf()
    if form == "GEMM":
        call = fused.two_level_linear, x, weight, None, None
    else:
        call = fused.two_level_convolve, x[..., None, None], weight[..., None, None], 1, 0, None, None, None
    assert error_of(*call) < 1e-3


@pytest.mark.parametrize("name", ["GEMM", "convolution"])
def test_the_result_goes_into_a_captures_buffer(name):
    reference_op, args = two_level_cases(DEVICE)[name]
    wanted = KERNELS[reference_op](*args)
    buffer = torch.full_like(wanted, torch.nan)
    assert KERNELS[reference_op](*args, out=buffer) is buffer and torch.equal(buffer, wanted)


def test_too_few_tiles_go_to_the_library(launched):
    choices = choice.Choices(draw(1).device, "ours")
    for reference_op, *args in (
        (fused.two_level_geglu, draw(5, 64), draw(32, 64), draw(32)),
        (fused.two_level_convolve, draw(1, 64, 4, 4), draw(16, 64, 3, 3), 1, 1, draw(16), None, None),
    ):
        assert distance(choices.call(reference_op, *args), reference_op(*args)) < 2e-3
    assert [kernel for kernel, _ in launched] == ["geglu", "add_bias"]
    with pytest.raises(fused.Unfit):
        KERNELS[fused.two_level_linear](draw(2, 64), draw(1280, 64), None, None)


def test_a_residual_that_is_broadcast_at_a_later_size_is_left_to_torch():
    with pytest.raises(fused.Unfit):
        KERNELS[fused.two_level_linear](draw(2, 200, 64), draw(64, 64), None, draw(1, 200, 64))
    with pytest.raises(fused.Unfit):
        x, weight = draw(2, 64, 16, 16), draw(64, 64, 3, 3)
        KERNELS[fused.two_level_convolve](x, weight, 1, 1, draw(64), x[:1], None)


def half(module):
    return module.to(DEVICE, torch.float16).eval().requires_grad_(False)


def calls_after_the_pass(function, *inputs, wins=lambda shape: True):
    graph, activations, weights = trace(function, *inputs)
    fuse(graph, lambda shape: False)
    two_level.take_gemms(graph, wins)
    two_level.take_convolutions(graph, wins)
    activate_in_place(graph)
    graph.lint()
    for found, wanted in zip(Interpreter(graph)([*activations, *weights]), tensors_in(function(*inputs)), strict=True):
        assert distance(found, wanted) < 5 * torch.finfo(found.dtype).eps
    return Counter(name_of(node.target) for node in graph.nodes if node.op == "call_function")


class Resnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, 128), nn.SiLU(), nn.Conv2d(128, 64, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1))
        self.skip = nn.Conv2d(128, 64, 1)

    def forward(self, x):
        return self.skip(x) + self.second(self.first(x))


def test_a_transformer_layer_needs_no_copy_of_its_weights_and_no_separate_add():
    calls = calls_after_the_pass(half(Transformer()), draw(2, 9, 64), draw(2, 7, 64))
    assert [calls[f"two_level_{name}"] for name in ("linears", "geglu", "linear")] == [1, 1, 2]
    assert not calls.keys() & {"linears", "linear", "add"}


def test_a_residual_block_is_norms_and_convolutions_alone():
    calls = calls_after_the_pass(half(Resnet()), draw(2, 128, 4, 4))
    assert calls == {"norm_groups": 2, "channels_last": 2, "two_level_convolve": 3}


class Around(nn.Module):
    def __init__(self, layer, body):
        super().__init__()
        self.layer, self.norm, self.body = layer, nn.LayerNorm(64), body

    def forward(self, x):
        return self.body(self.layer(x), self.norm, x)


@pytest.mark.parametrize(
    ("body", "is_absorbed"),
    [
        (lambda h, norm, x: x + h, True),
        (lambda h, norm, x: (lambda total: (total, norm(total)))(h + x), True),
        (lambda h, norm, x: norm(x + h), True),
        (lambda h, norm, x: h + h, False),
        (lambda h, norm, x: norm(h + h), False),
        (lambda h, norm, x: h + x[:1], False),
        (lambda h, norm, x: (h, h + x), False),
        (lambda h, norm, x: torch.add(x, h, alpha=2), False),
    ],
)
def test_only_a_plain_residual_add_goes_into_the_epilogue(body, is_absorbed, monkeypatch):
    residuals, reference_op = [], fused.two_level_linear

    def two_level_linear(*args):
        residuals.append(args[3] is not None)
        return reference_op(*args)

    monkeypatch.setattr(fused, "two_level_linear", two_level_linear)
    calls_after_the_pass(half(Around(nn.Linear(64, 64), body)), draw(2, 5, 64))
    assert residuals == [is_absorbed]


@pytest.mark.parametrize(
    "changes",
    [{"dilation": 2}, {"groups": 2}, {"stride": (1, 2)}, {"padding": "same"}, {"padding": 2}, {"kernel_size": (3, 1)}],
    ids=str,
)
def test_other_convolutions_stay_with_the_library(changes):
    layer = half(nn.Conv2d(128, 64, **{"kernel_size": 3, "padding": 1} | changes))
    assert calls_after_the_pass(layer, draw(1, 128, 6, 6))["convolve"] == 1


def test_a_relu_after_the_bias_is_kept():
    block = half(Around(nn.Conv2d(64, 64, 3, padding=1), lambda h, norm, x: F.leaky_relu(h, 0.2)))
    calls = calls_after_the_pass(block, draw(1, 64, 4, 4))
    assert calls["two_level_convolve"] == calls["add_bias"] == 1


@pytest.mark.parametrize(
    ("dtype", "wins", "call"),
    [(torch.bfloat16, True, "two_level_linear"), (torch.bfloat16, False, "linear"), (torch.float32, True, "linear")],
)
def test_a_layer_is_taken_only_in_half_precision_and_where_our_kernel_wins(dtype, wins, call):
    layer = half(nn.Linear(64, 64)).to(dtype)
    assert calls_after_the_pass(layer, draw(3, 64).to(dtype), wins=lambda shape: wins) == {call: 1}


def test_an_activation_between_two_taken_layers_stays_in_place():
    down = nn.Linear(64, 64)
    block = Around(nn.Linear(64, 128), lambda h, norm, x: block.down(gated(*h.chunk(2, -1))))
    block.down, gated = down, lambda a, b: F.silu(a) * b
    calls = calls_after_the_pass(half(block), draw(2, 5, 64))
    assert calls["two_level_linear"] == 2 and calls["narrow"] == calls["activate"] == 1


@pytest.mark.parametrize(("stride", "call"), [(1, "two_level_convolve_frames"), ((2, 1, 1), "convolve_frames")])
def test_a_causal_video_convolution_is_taken_unless_it_strides_in_time(stride, call):
    layer = half(nn.Conv3d(96, 16, 3, stride, (0, 1, 1))).bfloat16()
    block = Around(nn.Identity(), lambda h, norm, x: block.causal(torch.cat([x[:, :, :2], x], 2)))
    block.causal = layer
    assert calls_after_the_pass(half(block).bfloat16(), draw(1, 96, 3, 4, 4).bfloat16())[call] == 1


@pytest.mark.parametrize(
    ("setting", "tuned"),
    [
        ("", {"attention_fp32", "grouped_linear"}),
        ("ours", {"attention_fp32", "grouped_linear", "two_level_linear", "two_level_convolve"}),
        ("library", set()),
    ],
)
def test_the_engine_launches_what_was_chosen(setting, tuned, engine, launched, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, setting)
    slow_to_interpret = (fused.norm_rows, fused.norm_groups, fused.geglu, fused.linear_geglu) * (DEVICE == "cpu")
    kernels = {op: kernel for op, kernel in CudaEngine.kernels(engine).items() if op not in slow_to_interpret}
    monkeypatch.setattr(engine, "kernels", lambda: kernels)
    engine.require(draw(1).device)
    for module, inputs in ((Transformer(), [draw(2, 130, 64), draw(2, 7, 64)]), (Resnet(), [draw(2, 128, 12, 11)])):
        block = deployed(half(module), engine)
        results = [block(*inputs) for _ in range(3 if DEVICE == "cuda" else 1)]
        assert block.report.replays == len(results) and not block.report.reasons and not engine.take_notes()
        assert all(distance(result, module(*inputs)) < 5e-3 for result in results)
    assert {name for name, _ in launched if name.startswith(("two_level", "attention", "grouped"))} == tuned
