from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onediff_comfy.engines.cuda.passes import fuse
from onediff_comfy.engines.cuda.passes.activations import activate_in_place
from onediff_comfy.engines.cuda.passes.writes import chain_writes
from onediff_comfy.graph.effects import name_of
from onediff_comfy.graph.interpret import Interpreter
from onediff_comfy.graph.trace import trace
from support.blocks import CLOSE, Residual, Transformer, distance, draw, ready


def fused_calls(function, *inputs):
    """Fuses the traced function, checks its result, and returns the counts of the remaining calls."""
    graph, activations, weights = trace(function, *inputs)
    fuse(graph, lambda shape: False)
    chain_writes(graph)
    activate_in_place(graph)
    graph.lint()
    expected = function(*inputs)
    for found, wanted in zip(
        Interpreter(graph)([*activations, *weights]), expected if type(expected) is tuple else [expected], strict=True
    ):
        assert distance(found, wanted) < CLOSE
    return Counter(name_of(node.target) for node in graph.nodes if node.op == "call_function")


def test_a_residual_block_leaves_no_pass_over_the_image_unfused():
    block = ready(Residual())
    assert fused_calls(block, *block.inputs()) == {
        "norm_groups": 2, "channels_last": 2, "convolve": 2, "pointwise": 1, "add_bias": 1, "interpolate": 1,
        "linear": 1, "__getitem__": 1,
    }  # fmt: skip


def test_a_transformer_layer_is_fused():
    block = ready(Transformer())
    calls = fused_calls(block, *block.inputs())
    assert calls["norm_rows"] == 3 and calls["add"] == 1 and calls["linear"] == 2
    assert calls["linears"] == calls["grouped_linear"] == calls["linear_geglu"] == 1
    assert calls["attention"] == 2


@pytest.mark.parametrize(("width", "operation"), [(256, "attention"), (384, "wide_attention")])
def test_heads_too_wide_for_flash_attention_get_their_own_operation(width, operation):
    assert fused_calls(lambda x: F.scaled_dot_product_attention(x, x, x), draw(1, 1, 5, width)) == {operation: 1}


@pytest.mark.parametrize(
    "gated",
    [
        lambda a, b: a * F.gelu(b, approximate="tanh"),
        lambda a, b: b * F.gelu(a),
        lambda a, b: a * F.gelu(b) + b,
    ],
    ids=["tanh", "halves swapped", "gate used again"],
)
def test_only_the_exact_geglu_is_fused(gated):
    assert "geglu" not in fused_calls(lambda x: gated(*x.chunk(2, dim=-1)), draw(3, 32))
    assert "geglu" in fused_calls(lambda x: (lambda a, b: a * F.gelu(b))(*x.chunk(2, dim=-1)), draw(3, 32))


class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), body

    def forward(self, x):
        return self.body(self.conv(x), self.norm, x)


@pytest.mark.parametrize(
    "body",
    [
        lambda h, norm, x: (h, norm(h)),
        lambda h, norm, x: (lambda n: F.silu(n) + n)(norm(h)),
        lambda h, norm, x: torch.add(h, x, alpha=2),
        lambda h, norm, x: h + h,
        lambda h, norm, x: h + x[:1],
        lambda h, norm, x: h + x.double(),
        lambda h, norm, x: norm(h + x[:, :, :1]),
        lambda h, norm, x: F.interpolate(h, scale_factor=2.1),
        lambda h, norm, x: F.interpolate(h, scale_factor=2.0, mode="bilinear"),
    ],
)
def test_near_misses_keep_their_results(body):
    assert fused_calls(ready(Around(body)), draw(2, 16, 4, 4))["convolve"] == 1


class Upsampling(nn.Module):
    def __init__(self, resize, convolution):
        super().__init__()
        self.resize, self.conv = resize, nn.Conv2d(16, 16, **{"kernel_size": 3, "padding": 1} | convolution)

    def forward(self, x):
        return self.conv(F.interpolate(x, **self.resize))


@pytest.mark.parametrize(
    ("resize", "convolution", "is_folded"),
    [
        ({"scale_factor": 2.0}, {}, True),
        ({"size": [7, 8]}, {}, True),
        ({"scale_factor": 2.1}, {}, False),
        ({"scale_factor": 2.0, "mode": "bilinear"}, {}, False),
        ({"scale_factor": 2.0}, {"padding_mode": "circular"}, False),
        ({"scale_factor": 2.0}, {"padding": 0}, False),
        ({"scale_factor": 2.0}, {"kernel_size": 5}, False),
        ({"scale_factor": 2.0}, {"groups": 2}, False),
        ({"scale_factor": 2.0}, {"bias": False}, False),
    ],
)
def test_only_plain_upsampling_is_folded_into_its_convolution(resize, convolution, is_folded):
    calls = fused_calls(ready(Upsampling(resize, convolution)), draw(2, 16, 4, 4))
    assert calls["upsample_convolve"] == is_folded != calls["interpolate"]


def test_attention_with_a_key_mask_and_grouped_heads_is_fused():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    assert fused_calls(attend, draw(2, 4, 5, 8), draw(2, 2, 7, 8), draw(2, 1, 1, 7)) == {"attention": 1}


def test_causal_attention_and_a_mask_for_each_query_stay_with_torch():
    q = draw(1, 2, 5, 16)
    assert "attention" not in fused_calls(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), q)
    assert "attention" not in fused_calls(lambda q, m: F.scaled_dot_product_attention(q, q, q, m), q, draw(5, 5))


def normed(x):
    return F.layer_norm(x, (32,), eps=1e-6)


@pytest.mark.parametrize(
    ("body", "launches"),
    [
        (lambda x, y, a, b, g: torch.addcmul(b, normed(torch.addcmul(x, a, y)), 1 + a), 1),
        (lambda x, y, a, b, g: F.rms_norm(x + b * F.rms_norm(y, (32,), g), (32,), g) * (1 + a), 1),
        (lambda x, y, a, b, g: (lambda h: (h, normed(h) * (a + 1) + b))(x + y * a), 1),
        (lambda x, y, a, b, g: (lambda h: (h.sin(), normed(h) * a))(x + y * b), 2),
        (lambda x, y, a, b, g: (lambda n: (n * a + b, n * b + a))(normed(x)), 2),
        (lambda x, y, a, b, g: normed(x) * (2 + a), 1),
        (lambda x, y, a, b, g: normed(x) * torch.add(a, 1, alpha=3), 1),
        (lambda x, y, a, b, g: normed(x) * (1 - a) + y, 1),
        (lambda x, y, a, b, g: torch.addcmul(x, a, y, value=2), 0),
        (lambda x, y, a, b, g: x + x * y, 0),
        (lambda x, y, a, b, g: x + a.double() * y, 0),
        (lambda x, y, a, b, g: F.layer_norm(x, (5, 32)) * a, 0),
        (lambda x, y, a, b, g: F.layer_norm(x, (32,), g, g) * a, 0),
    ],
)
def test_modulation_and_its_near_misses(body, launches):
    inputs = draw(2, 5, 32), draw(2, 5, 32) + 1, draw(2, 1, 32), draw(1, 1, 32), draw(32)
    assert fused_calls(body, *inputs)["modulate"] == launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_rms_norm_without_an_epsilon_uses_torchs_default(dtype):
    x, one = torch.full((1, 2, 8), 3e-4, dtype=dtype), torch.ones(8, dtype=dtype)
    assert fused_calls(lambda x, a, g: F.rms_norm(x, (8,), g) * a, x, one[None, None].clone(), one)["modulate"] == 1


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda x, y: y * F.silu(x), True),
        (lambda x, y: torch.cat((y, F.gelu(x, approximate="tanh")), 2), True),
        (lambda x, y: torch.cat((y, F.silu(x) * y), -1), True),
        (lambda x, y: torch.cat((F.silu(x), y), 2), False),
        (lambda x, y: torch.cat((y, F.silu(x)), 1), False),
        (lambda x, y: torch.cat((y, F.gelu(x)), 2), False),
        (lambda x, y: F.silu(x) * y[:, :1], False),
    ],
)
def test_activations_and_their_near_misses(body, is_fused):
    assert fused_calls(body, draw(2, 5, 32), draw(2, 5, 32) + 1)["activate"] == is_fused


class Activated(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.body, self.up, self.down = body, nn.Linear(16, 96), nn.Linear(width, 16)

    def forward(self, x):
        return self.body(self.up(x), x, self.down)


def swiglu(h, x, down):
    gate, value = h.chunk(2, dim=-1)
    return down(F.silu(gate) * value)


def swiglu_with_the_gate_last(h, x, down):
    value, gate = h.chunk(chunks=2, dim=-1)
    return down(F.silu(gate) * value)


def after_attention(h, x, down):
    heads, rest = torch.split(h, [48, 48], dim=-1)
    q, k, v = heads[:, None].chunk(3, -1)
    return down(torch.cat((F.scaled_dot_product_attention(q, k, v)[:, 0], F.gelu(rest, approximate="tanh")), 2))


def gated_after_other_channels(h, x, down):
    gate, value = h.split([32, 64], -1)[1].chunk(2, -1)
    return down(torch.cat((x, F.silu(gate) * value), 2))


def with_no_room_in_front(h, x, down):
    return down(torch.cat((x, F.silu(h.chunk(2, -1)[0])), 2))


def with_the_factor_in_front(h, x, down):
    value, gate = h.chunk(2, -1)
    return down(torch.cat((x, F.silu(gate) * value), 2))


def after_a_view_of_the_same_result(h, x, down):
    _, first, second = h.chunk(3, -1)
    return down(torch.cat((first.to(h.dtype)[..., 8:24], F.silu(second)), 2))


def after_its_own_input(h, x, down):
    second = h.chunk(2, -1)[1]
    return down(torch.cat((second, F.silu(second)), 2))


def with_an_overlapping_factor(h, x, down):
    return down(F.silu(h.chunk(2, -1)[0]) * h[..., 8:56])


def with_a_later_reader(h, x, down):
    gate, value = h.chunk(2, -1)
    early = gate.mT.flatten(1)
    return down(F.silu(gate) * value), early.cos()


def with_a_part_handed_out(h, x, down):
    gate, value = h.chunk(2, -1)
    return gate, down(F.silu(gate) * value)


def split_by_tokens(h, x, down):
    gate, value = h.chunk(2, 1)
    return down(F.silu(gate) * value)


@pytest.mark.parametrize(
    ("body", "width", "is_in_place"),
    [
        (swiglu, 48, True),
        (swiglu_with_the_gate_last, 48, True),
        (after_attention, 64, True),
        (gated_after_other_channels, 48, True),
        (lambda h, x, down: down(F.silu(h) * x.repeat(1, 1, 6)), 96, True),
        (with_no_room_in_front, 64, False),
        (with_the_factor_in_front, 64, False),
        (after_a_view_of_the_same_result, 48, False),
        (after_its_own_input, 96, False),
        (with_an_overlapping_factor, 48, False),
        (with_a_later_reader, 48, False),
        (with_a_part_handed_out, 48, False),
        (split_by_tokens, 96, False),
    ],
)
def test_an_activation_overwrites_a_layers_result_that_nothing_else_needs(body, width, is_in_place):
    calls = fused_calls(ready(Activated(body, width)), draw(2, 6, 16))
    assert calls["activate"] == 1 and calls["linear_on_rows"] == calls["narrow"] == is_in_place


def rotated(x, table, columns=(0, 1)):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    first, second = columns
    return torch.addcmul(table[..., 0] * pairs[..., first], table[..., 1], pairs[..., second]).reshape(*x.shape)


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), norm(y)], 2), r), True),
        (lambda norm, x, y, r: rotated(norm(x).transpose(1, 2), r[:, :, :3].transpose(1, 2)), False),
        (lambda norm, x, y, r: rotated(norm(x.transpose(1, 2)), r[:, :, :3].transpose(1, 2)), True),
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), y], 2), r), False),
        (lambda norm, x, y, r: rotated(torch.cat([norm(x), norm(y)], 1), r[:, :, :3]), False),
        (lambda norm, x, y, r: rotated(norm(x), r[:, :, :3], (1, 0)), False),
        (lambda norm, x, y, r: rotated(norm(x), r[:, :, :1]), False),
    ],
)
def test_rotations_and_their_near_misses(body, is_fused):
    def function(x, y, table, gamma):
        return body(lambda each: F.rms_norm(each, (16,), gamma, 1e-3), x, y, table)

    calls = fused_calls(function, draw(2, 4, 3, 16), draw(2, 4, 3, 16) + 1, draw(2, 1, 6, 8, 2, 2), draw(16))
    assert calls["join_heads"] and not calls["rms_norm"] and calls["addcmul"] != is_fused


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda x, g: F.silu(F.normalize(x, dim=1) * 4.0 * g + 0), True),
        (lambda x, g: F.normalize(x, dim=2) * 4.0 * g, False),
        (lambda x, g: F.normalize(x, p=1.0) * 4.0 * g, False),
        (lambda x, g: F.normalize(x) * 4.0 * g[..., 0], False),
    ],
)
def test_channel_norms_and_their_near_misses(body, is_fused):
    assert fused_calls(body, draw(1, 16, 16, 3, 2), draw(16, 1, 1, 1))["norm_channels"] == is_fused


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda y: F.leaky_relu(y, 0.2), 0),
        (lambda y: F.relu(y, inplace=True), 0),
        (lambda y: F.leaky_relu(F.relu(y)), 1),
        (lambda y: F.leaky_relu(y, 0.2) * y, 1),
    ],
)
def test_a_relu_is_fused_into_a_bias_add_with_no_other_user(body, left):
    calls = fused_calls(lambda x, w, b: body(F.conv2d(x, w, b)), draw(1, 8, 5, 6), draw(16, 8, 3, 3), draw(16))
    assert calls["add_bias"] == 1 and calls["relu"] + calls["leaky_relu"] == left


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x, y: (gate := x.sigmoid() - 0.5, (x + y) * gate), 1),
        (lambda x, y: ((gate := torch.sigmoid(x) - 0.25) * 2, gate * (y + x)), 1),
        (lambda x, y: (x.sigmoid() - 0.5) * (x + y.exp()), 0),
        (lambda x, y: (x + y) * (0.5 - x.sigmoid()), 0),
        (lambda x, y: (x + y) * torch.sub(x.sigmoid(), 0.5, alpha=2), 0),
        (lambda x, y: (x + y) * ((x * y).sigmoid() - 0.5), 0),
        (lambda x, y: (x + y[:, :1]) * (x.sigmoid() - 0.5), 0),
    ],
    ids=["SPAN's", "gate read first", "late residual", "reversed", "alpha", "another input", "broadcast"],
)
def test_a_sigmoid_gate_is_fused_with_its_residual_add(body, count):
    assert fused_calls(body, draw(2, 8, 5, 6), draw(2, 8, 5, 6))["sigmoid_gate"] == count


@pytest.mark.parametrize(("wanted", "casts"), [(torch.bfloat16, 0), (torch.float16, 1)])
def test_an_rms_norm_loses_its_casts_only_if_they_cancel(wanted, casts):
    def function(x, gamma):
        return F.rms_norm(x.float(), (16,), gamma, 1e-5).to(wanted)

    inputs = draw(2, 3, 16).bfloat16(), draw(16).float()
    graph, activations, weights = trace(function, *inputs)
    fuse(graph, lambda shape: False)
    assert sum(name_of(node.target) == "float" for node in graph.nodes if node.op == "call_function") == casts
    assert distance(Interpreter(graph)([*activations, *weights])[0], function(*inputs)) < 8e-3


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (lambda y, x: y * 0.2 + x, True),
        (lambda y, x: x + 0.2 * y, True),
        (lambda y, x: F.relu(y) * 0.2 + x, False),
        (lambda y, x: y * 0.2 + x[..., :1], False),
        (lambda y, x: y * 0.2 + y, False),
    ],
)
def test_a_scaled_residual_and_its_near_misses(body, is_fused):
    inputs = draw(1, 8, 5, 6), draw(8, 8, 3, 3), draw(8)
    assert fused_calls(lambda x, w, b: body(F.conv2d(x, w, b, padding=1), x), *inputs)["add"] != is_fused


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (lambda x: F.silu(x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-2)), "norm_pixels"),
        (lambda x: x / torch.sqrt(torch.mean(x**2, dim=2, keepdim=True) + 1e-2), None),
        (lambda x: x / torch.sqrt(torch.mean(x**4, dim=1, keepdim=True) + 1e-2), None),
        (lambda x: x.sin() / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-2), None),
        (lambda x: F.pad(torch.cat([x[:, :, :1], x], 2), (1, 1, 1, 1, 0, 0), "reflect"), "mirror_frames"),
        (lambda x: F.pad(torch.cat([x, x + 1], 3), (1, 1, 1, 1, 0, 0), "reflect"), "mirror_frames"),
        (lambda x: F.pad(x, (1, 1, 1, 1, 0, 0), "replicate"), None),
        (lambda x: x.repeat(1, 3, 1, 1, 1), "repeat_channels"),
        (lambda x: x.repeat_interleave(3, dim=1), "repeat_channels"),
        (lambda x: x.repeat(1, 3, 2, 1, 1), None),
        (lambda x: x.view(1, 2, 2, 2, 2, 2, 3, 4).permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(1, 2, 4, 6, 8), "merge_axes"),
        (lambda x: x.view(1, 2, 2, 2, 2, 2, 3, 4).permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(1, 3, 4, 4, 8), None),
    ],
)
def test_video_patterns_and_their_near_misses(body, fused):
    ours = {"norm_pixels", "mirror_frames", "repeat_channels", "merge_axes"}
    assert fused_calls(body, draw(1, 16, 2, 3, 4)).keys() & ours == {fused} - {None}


@pytest.mark.parametrize("cuts", [[(0, 2), (2, 5)], [(0, 3), (2, 5)], [(1, 2)]], ids=["cover", "overlap", "gaps"])
@pytest.mark.parametrize("is_read_between", [False, True])
def test_modulations_and_gated_sums_in_slices(cuts, is_read_between):
    def function(x, vectors, gamma):
        normal, total, seen = F.rms_norm(x, (16,), gamma, 1e-3), x * 2, gamma
        for number, (start, stop) in enumerate(cuts):
            normal[start:stop].mul_(1.0 + vectors[number]).add_(vectors[2])
            seen = seen + normal.sum(0) if is_read_between else seen
        for number, (start, stop) in enumerate(cuts):
            total[start:stop].addcmul_(normal[start:stop], vectors[number])
        return total + seen

    calls = fused_calls(function, draw(5, 16), draw(3, 16), draw(16))
    assert calls["modulate_slices"] == 2 and (is_read_between or not calls.keys() & {"rms_norm", "with_part"})


def test_an_update_of_a_slice_runs_in_place_and_in_program_order():
    def function(x):
        a, b = x + 1, x * 2
        product = a[:, :2] * b[:, :2]
        b[:, :2] += 5
        b = b + 1
        a[:, :2] = product
        return torch.cat([a, b])

    calls = fused_calls(function, draw(2, 4, 8))
    assert calls["update_part"] == calls["put_part"] == 1 and not calls["with_part"]


@pytest.mark.parametrize("form", ["neighbours", "halves", "some halves", "too few for the kernel"])
def test_comfy_kitchen_rope_is_fused_with_its_norm(form):
    kitchen = pytest.importorskip("comfy_kitchen")

    def function(q, k, table, gamma):
        if form in ("neighbours", "halves"):
            q, k = (F.rms_norm(each, (96,), gamma, 1e-3).view(2, 5, 3, 32) for each in (q, k))
            return (kitchen.apply_rope if form == "neighbours" else kitchen.apply_rope_split_half)(q, k, table)
        q, k, count = q.view(2, 5, 3, 32), k.view(2, 5, 3, 32), 2 * table.shape[3]
        return kitchen.rms_rope_split_half(q, k, table, gamma[:32], gamma[64:], epsilon=1e-3, rot_dim=count)

    pairs = {"some halves": 8, "too few for the kernel": 4}.get(form, 16)
    calls = fused_calls(function, draw(2, 5, 96), draw(2, 5, 96) + 1, draw(1, 5, 1, pairs, 2, 2), draw(96))
    assert calls["rotate"] == (2 if pairs > 4 else 0) and not calls["rms_norm"]


@pytest.mark.parametrize(("axis", "layout", "is_joined"), [(1, "last", True), (1, "first", False), (2, "last", False)])
def test_images_in_channels_last_are_joined_along_their_last_axis(axis, layout, is_joined):
    x, y = (draw(2, 3, 4, 8).movedim(3, 1) if layout == "last" else draw(2, 8, 3, 4) for _ in range(2))
    assert fused_calls(lambda x, y: torch.cat([x, y], axis), x, y)["join_channels"] == is_joined
