"""One recording serves every size, and no use of a size turns it into a constant without a condition.

The check at a second size is switched off, so that only the recorded conditions protect the result.
"""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle import recording
from onediff_comfy.graph.sizes import Size
from support.blocks import CLOSE, Residual, Transformer, deployed, distance, draw, ready
from support.engines import make_cuda_runnable


class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.body = nn.Conv2d(16, 16, 3, stride=2, padding=1), body

    def forward(self, x, *args):
        return self.body(x, self.conv(x), *args)


@pytest.fixture
def engine(monkeypatch):
    make_cuda_runnable(monkeypatch)
    torch.manual_seed(0)
    return backends.ENGINES["cuda"]


@pytest.fixture
def unchecked(engine, monkeypatch):
    monkeypatch.setattr(recording, "_CHECKED_SIZES", 1)
    return lambda module: deployed(ready(module), engine, 1, may_restart=True)


def assert_matches_eager(block, *inputs):
    for _ in range(3):  # Eager launch, capture, replay.
        replays, found, wanted = block.report.replays, block(*inputs), block.module(*inputs)
        assert found.shape == wanted.shape and distance(found, wanted) < CLOSE
        assert block.report.replays == replays + 1, block.report.line()


def images(count):
    draw_size = random.Random(0).randint
    return [draw(draw_size(1, 3), 16, draw_size(3, 12), draw_size(3, 12)) for _ in range(count)]


def grid_like(x):
    axes = [torch.linspace(-1, 1, size, device=x.device, dtype=x.dtype) for size in x.shape[2:]]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).expand(x.shape[0], -1, -1, -1)


ARITHMETIC = {
    "reshape": lambda x, h: h.reshape(h.shape[0], -1, h.size(2) * h.size(dim=3)) + 1,
    "view": lambda x, h: x.contiguous().view(x.shape[0], 16, x.shape[3], x.shape[2]) * 2,
    "slice": lambda x, h: x[:, :, : h.shape[2], x.shape[3] // 2 :] * 2,
    "factor": lambda x, h: h * (1 - x.shape[2]) / h.numel(),
    "a whole shape": lambda x, h: F.interpolate(h, size=x.shape[2:]) + x.new_ones(x.size()),
    "arange": lambda x, h: h + torch.arange(h.shape[-1], device=h.device, dtype=h.dtype),
    "isinstance": lambda x, h: h * (2 if isinstance(x.shape[2], int) else 3),
    "einops": lambda x, h: rearrange(h, "b c h w -> b (h w) c") + 1,
    "product": lambda x, h: h.reshape(math.prod(h.shape[:2]), -1) + 1,
    "gather": lambda x, h: x.gather(3, torch.arange(h.shape[3], device=h.device).expand(*x.shape[:3], -1)),
    "index_select": lambda x, h: x.index_select(2, torch.arange(0, x.shape[2], 2, device=h.device)) + 1,
    "log2": lambda x, h: torch.log2(h.abs() + x.shape[2]),
    "fold": lambda x, h: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
    "grid_sample on a meshgrid": lambda x, h: F.grid_sample(x, grid_like(h), align_corners=False),
    "a truncated quotient": lambda x, h: h * int(h.numel() / (x.shape[0] * h.shape[2] * h.shape[3] / 2)),
}
BRANCHES = {
    "odd": (lambda x, h: h * (1 if x.shape[2] % 2 else -1), 2),
    "of a temporary": (lambda x, h: h * (1 if h.shape[3] > 3 else -1), 2),
    "two sizes": (lambda x, h: h * (1 if x.shape[2] < x.shape[3] else -1), 2),
    "a quotient": (lambda x, h: h * (1 if x.shape[2] / x.shape[3] < 1 else -1), 2),
    "max": (lambda x, h: h * max(h.shape[2], 4), 2),
    "len": (lambda x, h: h * len(x), 3),
    "range": (lambda x, h: sum(h[i] for i in range(h.shape[0])) + 0, 3),
    "unbind": (lambda x, h: sum(h.unbind(0)) + 0, 3),
    "squeeze": (lambda x, h: h.squeeze(0) * h.squeeze(0).ndim, 2),
}
EVERY_SIZE_DIFFERS = {
    "float": lambda x, h: h * (x.shape[2] * x.shape[3]) ** -0.5,
    "a quotient as an operand": lambda x, h: h * (x.shape[2] / x.shape[3]),
    "a quotient's type": lambda x, h: h * (x.shape[2] / 4 if isinstance(x.shape[2] / 4, float) else 0),
    "a rounded quotient": lambda x, h: h * (math.ceil(x.shape[2] / 2) + round(x.shape[3] / 3)),
    "a fraction": lambda x, h: h * (x.shape[2] / 8).as_integer_ratio()[1],
    "sqrt": lambda x, h: h * math.sqrt(x.numel()),
    "hash": lambda x, h: h * {x.shape[2]: 1}.get(5, -1),
    "text": lambda x, h: h * len(f"{x.shape[2] * x.shape[3]:b}{x.shape}"),
    "list": lambda x, h: h * len([0] * h.shape[2]) * h.shape.numel(),
    "stride": lambda x, h: h * x.stride(1),
    "split": lambda x, h: h.flatten(2).split(2, dim=2)[-1] + 1,
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_sizes_is_recorded_once(unchecked, name):
    block = unchecked(Around(ARITHMETIC[name]))
    for x in images(8):
        assert_matches_eager(block, x)
    assert block.report.recordings == 1


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_is_recorded_once(unchecked, name):
    block = unchecked(Around(BRANCHES[name][0]))
    for x in images(12):
        assert_matches_eager(block, x)
    assert block.report.recordings == BRANCHES[name][1]


@pytest.mark.parametrize("name", EVERY_SIZE_DIFFERS)
def test_size_used_as_a_plain_int_is_specialised(unchecked, name):
    block, inputs = unchecked(Around(EVERY_SIZE_DIFFERS[name])), images(10)
    for x in inputs:
        assert_matches_eager(block, x)
    built = block.report.recordings
    assert_matches_eager(block, inputs[-1])
    assert block.report.recordings == built > 1


def test_sizes_as_an_argument_and_in_the_result(unchecked):
    block = unchecked(Around(lambda x, h, size: (F.interpolate(h, size=[size[2], size[3]]), x.shape, [h.shape[2] + 1])))
    for x, other in zip(images(4), reversed(images(4)), strict=True):
        (found, *sizes), (wanted, *expected) = block(x, other.shape), block.module(x, other.shape)
        assert distance(found, wanted) < CLOSE and sizes == expected and type(sizes[1][0]) is int
    assert (block.report.recordings, block.report.replays) == (1, 4)


def test_a_call_that_falls_back_returns_plain_sizes(unchecked):
    block = unchecked(Around(lambda x, h: (x.shape[2], h.sum().item(), x.shape[3])))
    assert Size not in map(type, block(images(1)[0])) and not block.report.replays


@pytest.mark.parametrize("kind", [Residual, Transformer])
def test_fused_blocks_at_random_sizes(unchecked, kind):
    block, draw_size = unchecked(kind()), random.Random(1).randint
    for _ in range(12):
        batch, side, tokens = draw_size(1, 4), draw_size(2, 24), draw_size(2, 500)
        if kind is Residual:
            assert_matches_eager(block, draw(batch, 32, side, tokens % 9 + 2), draw(batch, 16))
        else:
            assert_matches_eager(block, draw(batch, side**2, 64), draw(batch, tokens, 64))
    assert block.report.recordings == 1


def test_addition_that_broadcasts_at_another_size(unchecked):
    block = unchecked(Around(lambda x, h, other: h + other))
    for batch in (2, 1):
        assert_matches_eager(block, draw(2, 16, 8, 8), draw(batch, 16, 4, 4))
    assert block.report.recordings == 1


def test_mismatched_sizes_raise_torchs_error_and_keep_the_recording(unchecked):
    block = unchecked(Around(lambda x, h, other: h + other))
    assert_matches_eager(block, draw(2, 16, 8, 8), draw(2, 16, 4, 4))
    with pytest.raises(RuntimeError, match="must match the size"):
        block(draw(2, 16, 8, 8), draw(2, 16, 5, 4))
    assert_matches_eager(block, draw(2, 16, 6, 6), draw(2, 16, 3, 3))
    assert block.report.recordings == 1 and not block.report.fallbacks


def test_a_size_that_takes_another_branch_runs_the_blocks_code_once(engine):
    calls = itertools.count()

    def body(x, h):
        next(calls)
        return h * len(x)

    block = deployed(ready(Around(body)), engine, may_restart=True)
    for batch in (1, 2, 3):
        block(draw(batch, 16, 4, 4))
    assert next(calls) == block.report.recordings == block.report.replays == 3


@pytest.mark.parametrize(
    "is_narrow", [lambda x, h: x.shape[3] < 5, lambda x, h: h.shape[3] < 3], ids=["input", "temporary"]
)
def test_a_size_recorded_as_a_constant_is_caught_after_many_sizes_that_did_not_fit(engine, is_narrow):
    module = Around(lambda x, h: h * getattr(x.shape[2], "value", x.shape[2]) if is_narrow(x, h) else h + 1)
    block = deployed(ready(module), engine, may_restart=True)
    for size in [(4, 4), *((4, width) for width in range(5, 15)), (8, 4)]:
        x = draw(1, 16, *size)
        assert distance(block(x), block.module(x)) < CLOSE
    assert block.report.replays >= 11


def test_check_at_a_second_size_catches_a_size_recorded_as_a_constant(engine):
    module = Around(lambda x, h: h * getattr(x.shape[2], "value", x.shape[2]))  # Bypasses symbolic tracking.
    block = deployed(ready(module), engine, may_restart=True)
    for side in (4, 8, 12):
        x = draw(1, 16, side, 4)
        assert distance(block(x), block.module(x)) < CLOSE
    assert block.report.replays == 1 and "did not match torch's" in block.report.line()
