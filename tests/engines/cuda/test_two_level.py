"""The two-level kernels and their pass: on the GPU if there is one, else through Triton's interpreter."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from onediff_comfy.engines.cuda import choice, fused
from onediff_comfy.engines.cuda.kernels import KERNELS, launch, with_wide_tiles
from onediff_comfy.engines.cuda.passes import fuse, two_level
from onediff_comfy.graph.effects import name_of
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from onediff_comfy.graph.tree import tensors_in
from support.blocks import DEVICE, Transformer, deployed, distance
from support.kernel_cases import two_level_cases
from support.launches import imitate, make_kernels_runnable

CASES = two_level_cases("cpu")
CONVOLUTIONS = [name for name in CASES if "convolution" in name]


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The name and the settings of each launch, on an RTX 30."""
    make_kernels_runnable(monkeypatch)
    imitate(monkeypatch, 86)
    torch.manual_seed(0)
    launches, real = [], launch.Kernel.__call__

    def call(kernel, *args, **settings):
        real(kernel, *args, **settings)
        launches.append((kernel.name, settings))

    monkeypatch.setattr(launch.Kernel, "__call__", call)
    return launches


def error_of(plain, *args):
    exact = plain(*tree_map_only(torch.Tensor, torch.Tensor.double, args))
    pairs = list(zip(tensors_in(with_wide_tiles()[plain](*args)), tensors_in(exact), strict=True))
    assert all(ours.shape == wanted.shape and ours.dtype == torch.float16 for ours, wanted in pairs)
    return torch.tensor([distance(*pair) for pair in pairs]).max()


def draw(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_torch(name, launched):
    plain, args = two_level_cases(DEVICE)[name]
    before = [tensor.clone() for tensor in tensors_in(args)]
    assert error_of(plain, *args) < 1e-3
    assert all(map(torch.equal, before, tensors_in(args)))
    ((kernel, settings),) = launched
    assert kernel.startswith("two_level") and not settings.get("ONE_RUN")
    assert name.endswith("in whole tiles") == (settings["COLUMNS"] == 128)


def test_tiles_are_narrow_unless_wide_ones_have_won(launched):
    plain, args = two_level_cases(DEVICE)["product in whole tiles"]
    assert torch.equal(KERNELS[plain](*args), with_wide_tiles()[plain](*args))
    assert [settings["COLUMNS"] for _, settings in launched] == [64, 128]


@pytest.mark.parametrize("name", CONVOLUTIONS[:2])
def test_under_fast_a_convolution_sums_in_fp16_throughout(name, launched, set_matmul):
    set_matmul("allow_fp16_accumulation", True)
    plain, args = two_level_cases(DEVICE)[name]
    assert error_of(plain, *args) < 3e-3
    assert [settings["ONE_RUN"] for _, settings in launched] == [True]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["product", "convolution", "convolution under fast"])
def test_sums_that_overflow_fp16_on_the_way_to_a_finite_result(form, set_matmul):
    """In one row the first run comes to 128,000 and the second takes it away again."""
    set_matmul("allow_fp16_accumulation", "fast" in form)
    x, weight = draw(384, 128), torch.full((16, 128), 10.0).to(DEVICE, torch.float16)
    x[200, :64], x[200, 64:] = 200, -199
    assert (x[200, :64] * weight[0, :64]).sum().isinf()
    if form == "product":
        call = fused.two_level_linear, x, weight, None, None
    else:
        call = fused.two_level_convolve, x[..., None, None], weight[..., None, None], 1, 0, None, None, None
    assert error_of(*call) < 1e-3


@pytest.mark.parametrize("name", ["product", "convolution"])
def test_the_result_goes_into_a_captures_buffer(name):
    plain, args = two_level_cases(DEVICE)[name]
    wanted = KERNELS[plain](*args)
    buffer = torch.full_like(wanted, torch.nan)
    assert KERNELS[plain](*args, out=buffer) is buffer and torch.equal(buffer, wanted)


def test_too_few_tiles_go_to_the_library(launched):
    assert error_of(fused.two_level_geglu, draw(5, 64), draw(32, 64), draw(32)) < 2e-3
    assert error_of(fused.two_level_convolve, draw(1, 64, 4, 4), draw(16, 64, 3, 3), 1, 1, draw(16), None, None) < 1e-3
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


def calls_after_the_pass(function, *inputs):
    graph, activations, weights = trace(function, *inputs)
    for apply in (fuse, two_level.take_products, two_level.take_convolutions):
        apply(graph)
    graph.lint()
    for found, wanted in zip(Interpreter(graph)([*activations, *weights]), tensors_in(function(*inputs)), strict=True):
        assert distance(found, wanted) < 5e-3
    return Counter(name_of(node.target) for node in graph.nodes if node.op == "call_function")


class Resnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, 128), nn.SiLU(), nn.Conv2d(128, 64, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1))
        self.skip = nn.Conv2d(128, 64, 1)

    def forward(self, x):
        return self.skip(x) + self.second(self.first(x))


def test_a_transformer_layer_needs_no_copy_of_its_weights_and_no_sum_of_its_own():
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
def test_only_a_plain_residual_sum_goes_into_the_epilogue(body, is_absorbed, monkeypatch):
    residuals, plain = [], fused.two_level_linear

    def two_level_linear(*args):
        residuals.append(args[3] is not None)
        return plain(*args)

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


def test_a_rectifier_after_the_bias_is_kept():
    block = half(Around(nn.Conv2d(64, 64, 3, padding=1), lambda h, norm, x: F.leaky_relu(h, 0.2)))
    calls = calls_after_the_pass(block, draw(1, 64, 4, 4))
    assert calls["two_level_convolve"] == calls["add_bias"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_types_are_left_alone(dtype):
    layer = half(nn.Linear(64, 64)).to(dtype)
    assert calls_after_the_pass(layer, draw(3, 64).to(dtype)) == {"linear": 1}


@pytest.mark.parametrize(
    ("setting", "kernels"),
    [
        ("", {"short_attention", "grouped_linear"}),
        ("ours", {"short_attention", "grouped_linear", "two_level_linear", "two_level_convolve"}),
        ("library", set()),
    ],
)
def test_the_engine_launches_what_was_chosen(setting, kernels, engine, launched, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, setting)
    slow_to_interpret = (fused.norm_rows, fused.norm_groups, fused.geglu, fused.linear_geglu) * (DEVICE == "cpu")
    monkeypatch.setattr(engine, "kernels", lambda: {op: KERNELS[op] for op in KERNELS if op not in slow_to_interpret})
    engine.require(draw(1).device)
    for module, inputs in ((Transformer(), [draw(2, 130, 64), draw(2, 7, 64)]), (Resnet(), [draw(2, 128, 12, 11)])):
        block = deployed(half(module), engine)
        results = [block(*inputs) for _ in range(3 if DEVICE == "cuda" else 1)]
        assert block.report.replays == len(results) and not block.report.reasons and not engine.take_notes()
        assert all(distance(result, module(*inputs)) < 5e-3 for result in results)
    raced = {name for name, _ in launched if name.startswith(("two_level", "short", "grouped"))}
    assert raced == kernels
