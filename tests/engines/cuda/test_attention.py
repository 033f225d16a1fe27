"""The attention kernels: on the GPU if there is one, else through Triton's interpreter."""

import inspect

import pytest
import torch

from onediff_comfy.engines.cuda import fused
from onediff_comfy.engines.cuda.kernels import launch
from onediff_comfy.engines.cuda.kernels.attention import attention
from support.blocks import DEVICE, distance
from support.launches import make_kernels_runnable

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # The interpreter cannot multiply bf16.
every_dtype = pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 3e-3}


@pytest.fixture(autouse=True)
def done(monkeypatch):
    """Returns a list with, for each call, the flags of the rows that the fp16 kernel finished without a retry."""
    make_kernels_runnable(monkeypatch)
    torch.manual_seed(0)
    launcher = inspect.getmodule(attention)
    flags, real = [], launcher._accumulate_in_fp16
    monkeypatch.setattr(launcher, "_accumulate_in_fp16", lambda *args: flags.append(real(*args)) or flags[-1])
    return flags


def heads(dtype, batch=1, count=2, queries=70, keys=300, width=64, group=1):
    shapes = (queries, count * group), (keys, count), (keys, count)
    return [torch.randn(batch, *shape, width).to(DEVICE, dtype).transpose(1, 2) for shape in shapes]


def exact(q, k, v, scale=None, mask=None):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    return fused.attention(q.double(), k.double(), v.double(), scale, mask)


def error(q, k, v, scale=None, mask=None, **settings):
    return distance(attention(q, k, v, scale, mask, **settings), exact(q, k, v, scale, mask))


@every_dtype
@pytest.mark.parametrize("kernel", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 2, "keys": 384},
        {"queries": 130, "keys": 391, "width": 128},
        {"width": 40, "queries": 1},
        {"width": 96, "group": 3},
        {"width": 256, "count": 1},
    ],
    ids=str,
)
def test_ordinary_heads_need_no_second_pass(sizes, kernel, dtype, done):
    assert error(*heads(dtype, **sizes), kernel=kernel) < TOLERANCE[dtype]
    assert len(done) == (kernel == "fp16") and all(flags.all() for flags in done)


@pytest.mark.parametrize("width", [64, 128])
def test_the_hopper_kernel_matches_torch(width):
    if not launch.hopper_sms():
        pytest.skip("needs a Hopper")
    assert error(*heads(torch.float16, keys=391, width=width), kernel="hopper") < 1e-3


@every_dtype
def test_heads_are_converted_a_few_at_a_time(dtype, monkeypatch):
    inputs = heads(dtype, batch=2, count=3, queries=9, group=2)
    whole = attention(*inputs, 0.2)
    monkeypatch.setattr(launch, "SCRATCH", 150_000)
    assert torch.equal(attention(*inputs, 0.2), whole) and error(*inputs, 0.2) < TOLERANCE[dtype]


@every_dtype
@pytest.mark.parametrize("keys", [77, 300])
@pytest.mark.parametrize("kind", ["boolean", "minus infinity", "lowest", "bias", "shared"])
def test_a_key_mask_is_applied(kind, keys, dtype, done):
    q, k, v = heads(dtype, batch=2, count=1, keys=keys, group=2)
    kept, zeros = torch.rand(2, 1, 1, keys, device=DEVICE) < 0.5, q.new_zeros(2, 1, 1, keys)
    kept[0, ..., :64] = False
    mask = {
        "boolean": kept,
        "minus infinity": zeros.masked_fill(~kept, -torch.inf),
        "lowest": zeros.masked_fill(~kept, torch.finfo(dtype).min),
        "bias": torch.randn_like(zeros),
        "shared": kept[:1],
    }[kind]
    for x in (k, v) if kind not in ("bias", "shared") else ():
        x *= torch.where(kept.mT, 1, 1000).to(dtype)
    assert error(q, k, v, None, mask) < TOLERANCE[dtype] < distance(exact(q, k, v), exact(q, k, v, None, mask))
    assert all(flags.all() for flags in done)


@every_dtype
def test_a_fully_masked_row_gives_zeros(dtype):
    inputs, mask = (
        heads(dtype, batch=2),
        torch.tensor([False, True], device=DEVICE).view(2, 1, 1, 1).repeat(1, 1, 1, 300),
    )
    found = attention(*inputs, None, mask)
    assert not found[0].any() and distance(found[1], exact(*inputs)[1]) < TOLERANCE[dtype]


@every_dtype
def test_large_channels_and_a_large_mean_key_are_scaled_away(dtype, done):
    q, k, v = heads(dtype)
    large = 1e6 if dtype == torch.bfloat16 else 1e4
    v[..., 5] *= large
    k[..., 7] *= large / 10
    q[..., 7] /= large / 10
    k[..., 9] += 200
    found, wanted = attention(q, k, v, None), exact(q, k, v)
    assert max(distance(found[..., part], wanted[..., part]) for part in (5, slice(6, None))) < TOLERANCE[dtype]
    assert done[0].all()


@every_dtype
@pytest.mark.parametrize("fault", ["scores in the thousands", "an unsampled value", "an unsampled key"])
def test_tiles_outside_the_range_of_fp16_are_recomputed_in_fp32(fault, dtype, done):
    q, k, v = heads(dtype, queries=200)
    large = 1e6 if dtype == torch.bfloat16 else 1e4
    if fault == "scores in the thousands":
        q[0, 1, 150] *= 2000
    else:
        (v if fault == "an unsampled value" else k)[0, 1, 0] *= large
    found, wanted = attention(q, k, v, None), exact(q, k, v)
    assert found.isfinite().all() and distance(found, wanted) < TOLERANCE[dtype]
    assert distance(found[0, 1, 150], wanted[0, 1, 150]) < 2 * TOLERANCE[dtype]
    assert done[0][0, 0].all() and not done[0][0, 1].all()


def test_a_mask_for_each_query_is_left_to_torch():
    q, k, v = heads(torch.float16)
    with pytest.raises(fused.Unfit):
        attention(q, k, v, None, q.new_zeros(1, 1, 70, 300))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fp16", "fp32"])
def test_offsets_do_not_overflow_int32(kernel):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free VRAM")
    tokens = torch.empty(1, 600, 2**22, dtype=torch.bfloat16, device="cuda")[..., :384].normal_()
    q, k, v = (part.unflatten(-1, (2, 64)).transpose(1, 2) for part in tokens.chunk(3, -1))
    assert distance(attention(q, k, v, None, kernel=kernel), exact(q, k, v)) < 3e-3
    del tokens, q
    k, v = k.contiguous(), v.contiguous()
    q = k[:, :, :1].expand(1, 2, 2**24 + 300, 64)
    assert distance(attention(q, k, v, None, kernel=kernel)[:, :, -1], exact(q[:, :, :1], k, v)[:, :, 0]) < 4e-3
