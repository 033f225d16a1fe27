"""Compares each built-in converter with torch, inside a real OneFlow graph."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from onediff_comfy.engines.derived import DerivedWeights
from onediff_comfy.engines.oneflow.engine import OneFlowEngine
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace
from onediff_comfy.register_comfy import ops, register_op

X, IMAGE, VIDEO, HEADS = (2, 3, 4), (2, 4, 5, 7), (1, 4, 3, 5, 4), (2, 2, 5, 8)
UNARY = ["abs", "cos", "erf", "exp", "neg", "reciprocal", "sigmoid", "sin", "square", "tanh", "relu"]
POSITIVE = ["log", "sqrt", "rsqrt"]
sdpa = F.scaled_dot_product_attention

CASES = {
    "unary": (lambda x: [getattr(torch, name)(x) for name in UNARY] + [-x], X),
    "unary of positives": (lambda x: [getattr(x.abs(), name)() for name in POSITIVE], X),
    "activations": (lambda x: [F.silu(x), F.mish(x), F.relu(x), F.leaky_relu(x, 0.2)], X),
    "gelu": (lambda x: [F.gelu(x), F.gelu(x, approximate="tanh")], X),
    "in place": (lambda x: F.silu((x + 1).mul_(x).add_(2), inplace=True), X),
    "arithmetic": (lambda x, y: [x + y, x - y, x * y, x / y, y - x, torch.add(x, y, alpha=2)], X, (3, 1)),
    "with numbers": (lambda x: [1 + x, 1.0 - x, 2 * x, 2 / x, x / 3, x**2, x.sub(1, alpha=3), x / 1.0], X),
    "number tensor": (lambda x, y: [x * y, y + 1], X, ()),
    "mixed types": (lambda x, y: x + y.half(), X, X),
    "comparisons": (lambda x, y: [x < y, x <= y, x > 0, x >= 0.5, x == y, x != y], X, X),
    "clamp": (lambda x: [x.clamp(-0.5, 0.5), x.clamp(min=0), torch.clip(x, max=0.1)], X),
    "where": (lambda x, y: torch.where((x > 0).float().bool(), torch.ones(1, 1), y), (2, 3), (1, 1)),
    "masked_fill": (lambda x, y: x.masked_fill(y > 0, -9.0), X, (3, 1)),
    "casts": (lambda x: [x.half(), x.bfloat16().float(), x.double(), x.to(torch.int32), x.type(torch.float16)], X),
    "casts by example": (lambda x: [x.to(x.double()), x.type_as(x.half()), x.to("cpu", torch.half)], X),
    "copies": (lambda x: [x.clone(), x.to(x.device, copy=True), x.transpose(0, 1).contiguous()], X),
    "arange": (lambda x: [torch.arange(5), torch.arange(2, 9, 3), torch.arange(0, 1, 0.25), x + 1], X),
    "arange by name": (lambda x: x * torch.arange(start=0, end=4, dtype=x.dtype, device=x.device) / 4, X),
    "integer division": (lambda x: x * (torch.arange(4) / 3) + torch.arange(4) * 0.5, X),
    "constants": (lambda x: [torch.zeros(2, 3), torch.ones((2,)), torch.full((2,), 3), x.new_ones(2), x + 1], X),
    "constants alike": (lambda x: [torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 2), x.new_zeros(2)], X),
    "reshape": (lambda x: [x.reshape(-1, 4) + 1, x.view((6, 4)) + 1, torch.reshape(x, shape=x.shape[::-1]) + 1], X),
    "reshape alike": (lambda x, y: [x.view_as(y) + y, y[:1].expand_as(y) + y], X, (6, 4)),
    "flatten": (lambda x: [x.flatten(start_dim=1) + 1, x.flatten() + 1, x.unflatten(-1, (2, -1)) + 1], X),
    "squeeze": (lambda x: [x.squeeze() + 1, x.squeeze(-1) + 1, x.squeeze(1) + 1, x.unsqueeze(-1) + 1], (1, 3, 1)),
    "permute": (lambda x: [x.permute(2, 0, 1) + 1, x.permute([0, -1, 1]) + 1, x[0].t() + 1], X),
    "movedim": (lambda x: [x.movedim(1, -1) + 1, x.movedim((0, 1), (2, 0)) + 1], IMAGE),
    "expand": (lambda x: [x.expand(2, -1, 4) + 1, x.expand([1, 3, 2]) + 1], (1, 3, 1)),
    "repeat": (lambda x: [x.repeat(2, 1, 1, 2), x.repeat_interleave(2, dim=1), x.repeat_interleave(2)], X),
    "join": (lambda x, y: [torch.cat([x, y], dim=-1), torch.cat((x,)), torch.stack((x, y), -1)], X, X),
    "index": (lambda x: [x[1] + 1, x[..., None] + 1, x[:, None, -1] + 1, x[0, 1, 2] + 1, x[None, ..., 1] + 1], X),
    "slice": (lambda x: [x[1:] + 1, x[:, -2:] + 1, x[..., ::3] + 1, x[:, :99, 1:-1] + 1, x.narrow(2, -3, 2) + 1], X),
    "chunk": (lambda x: [part + 1 for part in (*x.chunk(2, dim=-1), *torch.chunk(x, 4, 2))], IMAGE),
    "split": (lambda x: [part + 1 for part in (*x.split(3, -1), *torch.split(x, [1, 2], 1), *x.unbind(-2))], X),
    "linear": (lambda x, w, b: [F.linear(x, w, b), F.linear(x[0], w), F.linear(x[0, 0], w, b)], X, (5, 4), (5,)),
    "matmul": (lambda x, y: [x @ y, torch.bmm(x, y), torch.mm(x[0], y[0]), x.matmul(y[0])], X, (2, 4, 5)),
    "matmul of vectors": (lambda x, y: [x @ y, y @ y, y @ x.transpose(1, 2)], X, (4,)),
    "half mm": (lambda x, y: torch.mm(x.half().flatten(1), y.half()).reshape(-1).float(), (3, 1, 2), (2, 4)),
    "baddbmm": (lambda x, y, z: [z.baddbmm(x, y, beta=0, alpha=2), z[0].addmm(x[0], y[0])], X, (2, 4, 5), (2, 3, 5)),
    "einsum": (lambda q, k: [torch.einsum("b i d, b j d -> b i j", q, k), torch.einsum("bid->di", [q])], X, X),
    "attention": (lambda q, k, v: [sdpa(q, k, v), sdpa(q[0], k[0], v[0], scale=0.1)], (2, 2, 3, 8), HEADS, HEADS),
    "masked attention": (lambda q, m: [sdpa(q, q, q, m), sdpa(q, q, q, attn_mask=m >= m[:, :1])], HEADS, (5, 5)),
    "softmax": (lambda x: [x.softmax(dim=-1), F.softmax(x, 1), torch.softmax(x, 0, torch.float64)], X),
    "reductions": (lambda x: [x.sum(), x.sum(1), x.mean((0, -1), keepdim=True), x.amax(-1), x.amin(0)], X),
    "group_norm": (lambda x, w, b: [F.group_norm(x, 2, w, b), F.group_norm(x, 4, eps=0.1)], IMAGE, (4,), (4,)),
    "group_norm of video": (lambda x, w, b: F.group_norm(x, 1, w, b), VIDEO, (4,), (4,)),
    "layer_norm": (lambda x, w, b: [F.layer_norm(x, (4,), w, b), F.layer_norm(x, (4,), w)], X, (4,), (4,)),
    "layer_norm of all": (lambda x: [F.layer_norm(x, (3, 4)), F.layer_norm(x, X)], X),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=1), X, (2, 3, 3)),
    "conv2d": (lambda x, w, b: [F.conv2d(x, w, b, 2, 1), F.conv2d(x, w, b, 1, (2, 1), 2)], IMAGE, (3, 4, 3, 3), (3,)),
    "grouped conv": (lambda x, w, b: F.conv2d(x, w, b, groups=2), IMAGE, (6, 2, 3, 3), (6,)),
    "conv3d": (lambda x, w, b: F.conv3d(x, w, b, padding=(1, 0, 0)), VIDEO, (2, 4, 3, 1, 1), (2,)),
    "avg_pool2d": (lambda x: [F.avg_pool2d(x, kernel_size=2, stride=2), F.avg_pool2d(x, 3, 2, 1)], IMAGE),
    "pad": (lambda x: [F.pad(x, (0, 1, 0, 1), value=0), F.pad(x, (2, 1), value=3.0)], IMAGE),
    "pad modes": (lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("circular", "reflect", "replicate")], IMAGE),
    "pad video": (lambda x: [F.pad(x, (1, 1, 1, 1, 2, 0), mode) for mode in ("constant", "replicate")], VIDEO),
    "double size": (lambda x: [F.interpolate(x, size=[10, 14]), F.interpolate(x, scale_factor=(2.0, 2.0))], IMAGE),
    "odd size": (lambda x: [F.interpolate(x, size=(9, 13)), F.interpolate(x, scale_factor=0.7)], IMAGE),
    "nearest-exact": (lambda x: F.interpolate(x, size=(9, 14), mode="nearest-exact"), IMAGE),
    "resize video": (lambda x: F.interpolate(x, size=(3, 10, 7)), VIDEO),
}  # fmt: skip

REFUSED = {
    "division with rounding": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "a view as another type": lambda x: x.view(torch.int32) + 1,
    "bicubic interpolation": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "negative padding": lambda x: F.pad(x, (-1, 1)),
    "named padding": lambda x: F.conv2d(x, x, padding="valid"),
    "pooling without a batch": lambda x: F.avg_pool2d(x[0], 2),
    "causal masking": lambda x: sdpa(x, x, x, is_causal=True),
    "float8_e4m3fn": lambda x: x.to(torch.float8_e4m3fn).float(),
    "no kernel": lambda x: F.conv2d(x.half(), x.half()),
    "empty tensor": lambda x: torch.cat([x[:0], x]),
    "over 8 axes": lambda x: x.reshape(2, 2, 2, 5, 7, 1, 1, 1, 1).transpose(0, 4).contiguous(),
    "no OneFlow converter": lambda x: x.long() % -3,
}


def seeded(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def on_oneflow(function, *tensors):
    graph, activations, weights = trace(function, *tensors)
    return OneFlowEngine().compile(graph).bind(DerivedWeights())(activations, weights)


def assert_agrees(function, *tensors, **tolerances):
    expected = function(*tensors)
    expected = expected if isinstance(expected, list) else [expected]
    torch.testing.assert_close(on_oneflow(function, *tensors), expected, **tolerances)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(ops, "_converters", dict(ops._converters))


@pytest.mark.oneflow
@pytest.mark.parametrize("name", CASES)
def test_converter_agrees_with_torch(name):
    function, *shapes = CASES[name]
    assert_agrees(function, *seeded(*shapes))


def test_every_converter_has_a_case():
    targets = {node.target for f, *shapes in CASES.values() for node in trace(f, *seeded(*shapes))[0].nodes}
    built_in = {converter for converter in ops._converters.values() if ".oneflow_ops." in converter.__module__}
    assert built_in - set(map(ops.converter_for, targets)) == set()


@pytest.mark.oneflow
@pytest.mark.parametrize("reason", REFUSED)
def test_unsupported_ops_fall_back_with_the_reason(reason):
    with pytest.raises(Fallback, match=reason):
        on_oneflow(REFUSED[reason], *seeded(IMAGE))


@pytest.mark.oneflow
def test_group_norm_keeps_the_variance_of_long_groups_with_a_large_mean():
    (x,) = seeded((1, 2, 512, 512))
    assert_agrees(lambda x: F.group_norm(x, 1), x + 100, atol=1e-4, rtol=1e-4)


@pytest.mark.oneflow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_resizing_picks_the_same_pixels_as_torch(mode):
    def resize(x):
        return [F.interpolate(x[..., :old], size=(1, new), mode=mode) for old, new in pairs]

    pairs = [(26, 22), (14, 46), (39, 33), (21, 69), (2, 82), (19, 37), (38, 75), (40, 120)]
    assert_agrees(resize, torch.arange(40.0).reshape(1, 1, 1, 40), atol=0, rtol=0)


@pytest.mark.oneflow
def test_register_op_adds_a_converter(own_registry):
    assert not ops.is_registered(torch.hypot)

    @register_op(torch.hypot, torch.Tensor.hypot)
    def hypot(flow, input, other):
        return flow.sqrt(input * input + other * other)

    assert ops.is_registered(torch.Tensor.hypot)
    assert_agrees(lambda x, y: torch.hypot(x, other=y), *seeded(X, X))


@pytest.mark.oneflow
def test_a_later_converter_replaces_the_one_in_a_cached_graph(own_registry):
    (x,) = seeded(X)
    assert_agrees(torch.sin, x)
    register_op(torch.sin)(lambda flow, input: flow.cos(input))
    torch.testing.assert_close(on_oneflow(torch.sin, x), [x.cos()])


@pytest.mark.parametrize("arguments", [(), ("hypot",)])
def test_register_op_requires_callables(arguments):
    with pytest.raises(TypeError, match="torch callables"):
        register_op(*arguments)


def test_the_registry_and_the_engine_load_without_importing_oneflow():
    script = f"""
import runpy, sys, torch
runpy.run_path({str(Path(__file__).parents[2] / "__main__.py")!r})["import_clone"]()
from onediff_comfy.engines.oneflow.engine import OneFlowEngine
from onediff_comfy.register_comfy.ops import is_registered
OneFlowEngine()
print(is_registered(torch.einsum), "oneflow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]
