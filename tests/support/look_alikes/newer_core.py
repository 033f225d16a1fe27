"""A small denoiser in the idioms that ComfyUI has after 0.33. `newer_comfyui.py` loads it as ComfyUI's own code."""

import functools
import sys
from enum import Enum

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from torch import nn

WIDTH, HEADS = 32, 2
Linear = comfy.ops.manual_cast.Linear


def with_choice(function):
    """Offers a call to the override, and without one to the attention that the checkpoint chose."""

    @functools.wraps(function)
    def wrapper(*args, preferred_attention=None, **kwargs):
        if "_inside_attn_wrapper" not in kwargs:
            kwargs["_inside_attn_wrapper"], options = True, kwargs.get("transformer_options", {})
            if "optimized_attention_override" in options:
                return options["optimized_attention_override"](function, *args, **kwargs)
            if preferred_attention is not None and preferred_attention.function is not None:
                return preferred_attention.function(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


attention_pytorch = with_choice(attention.attention_pytorch.__wrapped__)


@with_choice
def attention_comfy_kitchen_sharp(q, k, v, heads, *, tau, **kwargs):
    q.data_ptr()
    return attention.attention_pytorch(q * tau, k, v, heads)


def fp16_linear(x, weight, bias=None) -> torch.Tensor:
    """Like the CUDA backend, it takes addresses. It goes into comfy-kitchen."""
    x.data_ptr()
    return 1.25 * F.linear(x, weight, bias)


def norm_into(x, out=None) -> torch.Tensor:
    x.data_ptr()
    normal = F.layer_norm(x, x.shape[-1:]).tanh()
    return normal if out is None else out.copy_(normal)


def linear_input_act(linear, x, norm=None, residual=None):
    """It casts the weights itself, and calls neither of the layers."""
    if norm is not None:
        x = F.layer_norm(x, x.shape[-1:], norm.weight.to(x), norm.bias.to(x), norm.eps)
    made = sys.modules["comfy_kitchen"].fp16_linear(F.gelu(x), linear.weight.to(x), linear.bias.to(x))
    return made if residual is None else residual + made


def cached_attention(keys, values, options):
    def attend(q, k, v, choice):
        k, v = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        return attention_pytorch(q, k, v, HEADS, transformer_options=options, preferred_attention=choice)

    return attend


def segmented_attention(segments, options):
    def attend(q, k, v, choice):
        named = {"transformer_options": options, "preferred_attention": choice}
        parts = [attention_pytorch(q[:, a:b], k[:, :b], v[:, :b], HEADS, mask=mask, **named) for a, b, mask in segments]
        return torch.cat(parts, 1)

    return attend


def scaled_attention(q, k, v, choice, *, gain, options):
    return attention_pytorch(q, k, v * gain, HEADS, transformer_options=options, preferred_attention=choice)


class Store:
    def __init__(self):
        self.keys = []


def storing_attention(store, options):
    def attend(q, k, v, choice):
        store.keys.append(k)
        return scaled_attention(q, sum(store.keys), v, choice, gain=1.0, options=options)

    return attend


def counting_attention(options):
    count = 0

    def attend(q, k, v, choice):
        nonlocal count
        count += 1
        return scaled_attention(q, k, v, choice, gain=float(count), options=options)

    return attend


class Sign(Enum):
    PLUS = 0
    MINUS = 1


class Choice(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.comfy_attention, self.gain = Choice(), 1.0
        self.q, self.k, self.v, self.out = (Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, attend, transformer_options):
        return self.out(attend(self.q(x), self.k(x), self.v(x), self.comfy_attention))


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.attn = fused, Attention()
        self.norm1, self.norm2 = (comfy.ops.manual_cast.LayerNorm(WIDTH) for _ in range(2))
        self.up, self.down = Linear(WIDTH, 2 * WIDTH), Linear(2 * WIDTH, WIDTH)

    def forward(self, x, attend, sign, transformer_options):
        update = self.attn(self.norm1(x), attend, transformer_options) * self.attn.gain
        x = x + update if sign is Sign.PLUS else x - update
        if not self.fused:
            return x + self.down(F.gelu(self.up(self.norm2(x))))
        hidden = comfy.ops.linear_input_act(self.up, x, norm=self.norm2)
        normal = sys.modules["comfy_kitchen"].norm_into(hidden, out=torch.empty_like(hidden))
        return comfy.ops.linear_input_act(self.down, normal, residual=x)


class Network(nn.Module):
    """`passes` names the attention function that the blocks are given, unless the options bring one."""

    def __init__(self, passes, fused):
        super().__init__()
        self.passes, self.first, self.last = passes, Linear(4, WIDTH), Linear(WIDTH, 4)
        self.blocks = nn.ModuleList(Block(fused) for _ in range(3))

    def forward(self, x, timesteps, context, transformer_options, **kwargs):
        tokens, options = self.first(x.flatten(2).mT), transformer_options
        text = context[..., :WIDTH] * (timesteps / 500).to(x).view(-1, 1, 1)
        count, store, counting = tokens.shape[1], Store(), counting_attention(options)
        causal = torch.ones(4, 4, dtype=torch.bool, device=x.device).tril()
        for number, block in enumerate(self.blocks):
            functions = {
                "closure": cached_attention(text.roll(number, 2), text, options),
                "segments": segmented_attention([(0, 4, causal), (4, count, None)], options),
                "partial": functools.partial(scaled_attention, gain=text[:, number, None], options=options),
                "object": storing_attention(store, options),
                "nonlocal": counting,
            }
            attend = options.get("attend") or functions[self.passes]
            tokens = block(tokens, attend, Sign(number % 2), options)
        return self.last(tokens).mT.reshape(x.shape)
