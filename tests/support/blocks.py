"""Small modules with the patterns of a UNet, for tests that need no ComfyUI."""

import torch
import torch.nn.functional as F
from torch import nn

from onediff_comfy.deploy.context import Context, Policy
from onediff_comfy.deploy.cycle.block import DeployableBlock
from onediff_comfy.deploy.report import Report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 48, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, 48), nn.SiLU(inplace=True), nn.Conv2d(48, 48, 3, padding=1))
        self.time, self.skip = nn.Linear(16, 48), nn.Conv2d(32, 48, 1)

    def forward(self, x, time):
        h = self.second(self.first(x) + self.time(time)[..., None, None])
        return F.interpolate(self.skip(x) + h, scale_factor=2.0)

    def inputs(self, size=6):
        return draw(2, 32, size, size + 1), draw(2, 16)


class Transformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.width = width
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = (nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3)) for _ in range(2))
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x, context):
        def attend(projections, *sources):
            heads = x.shape[0], -1, 2, self.width // 2
            parts = (p(s).view(heads).transpose(1, 2) for p, s in zip(projections, sources, strict=True))
            return F.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(x.shape)

        normal = self.norms[0](x)
        x = x + attend(self.own, normal, normal, normal)
        x = x + attend(self.cross, self.norms[1](x), context, context)
        value, gate = self.up(self.norms[2](x)).chunk(2, dim=-1)
        return x + self.down(value * F.gelu(gate))

    def inputs(self, size=20):
        return draw(2, size * size, self.width), draw(2, 7, self.width)


def draw(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


def ready(module):
    return module.to(DEVICE, DTYPE).eval().requires_grad_(False)


def deployed(module, engine, version=None, **policy):
    return DeployableBlock(module, Context(engine, Policy(**policy), Report("block", engine.name), version))


def distance(value, reference):
    return float((value.double() - reference.double()).norm() / reference.double().norm())


CLOSE = 5e-3 if torch.float16 == DTYPE else 1e-5
