"""The dataclasses that describe a zoo entry, and shorthands for its input shapes."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

Shape = tuple[int, ...]
Latent = Shape | list[Shape]
"""A latent's shape, or a list of shapes for a nested latent such as video with audio."""
Overrides = dict[str, dict[str, Any]]
"""Constructor arguments to override, keyed by the class's dotted path under `comfy`."""


@dataclass(frozen=True)
class Axis:
    """A dimension derived from the latent: `round(latent.shape[index] * times) + plus`."""

    index: int
    times: float = 1
    plus: int = 0


T, H, W = Axis(-3), Axis(-2), Axis(-1)


@dataclass(frozen=True)
class Seeded:
    """The spec of a seeded conditioning tensor. The kind `vision` wraps noise as a CLIP vision output."""

    shape: tuple[int | Axis, ...]
    kind: Literal["noise", "ones", "mask", "tokens", "vision"] = "noise"


def noise(*shape: int | Axis) -> Seeded:
    return Seeded(shape)


def ones(*shape: int | Axis) -> Seeded:
    return Seeded(shape, "ones")


TOKENS = 12
TEXT = (1, TOKENS, 32)
POOLED = {"pooled_output": noise(1, 32)}
UNPADDED = {"attention_mask": Seeded((1, TOKENS), "mask")}


def images(channels: int, scale: int = 1) -> tuple[Shape, Shape]:
    return (1, channels, 8 * scale, 8 * scale), (1, channels, 8 * scale, 12 * scale)


def videos(channels: int, frames: tuple[int, int] = (2, 3)) -> tuple[Shape, Shape]:
    return (1, channels, frames[0], 8, 8), (1, channels, frames[1], 8, 12)


def stills(channels: int) -> tuple[Shape, Shape]:
    """Returns the one-frame latent shapes of an image model that uses a video VAE."""
    return videos(channels, (1, 1))


@dataclass(frozen=True)
class Denoiser:
    unet_config: dict[str, Any]
    """Overrides for the `unet_config` and `unet_extra_config` of the class in `comfy.supported_models`."""
    latents: tuple[Latent, Latent]
    context: Shape = TEXT
    conditioning: dict[str, Any] = field(default_factory=dict)
    """The conditioning's other entries. Each `Seeded`, alone or in a list, becomes a tensor."""
    keeps_first_frame: bool = False
    """Whether the latent has a noise mask, as in image to video, which gives each frame its own timestep."""
    starts_empty: bool = False
    """Whether the latent is zeros, because the family's latent format would change the shape of any other."""
    outer_weights: dict[str, Shape] = field(default_factory=dict)
    """Weights that a checkpoint holds beside the network's."""
    overrides: Overrides = field(default_factory=dict)
    full: "Denoiser | None" = None
    """The same model with its real hidden sizes and input sizes, but few blocks."""

    def but(self, conditioning: dict[str, Any] | None = None, **config: Any) -> "Denoiser":
        """Returns a copy of this entry with more conditioning or a changed config, and no full size."""
        merged = self.conditioning | (conditioning or {})
        return replace(self, unet_config=self.unet_config | config, conditioning=merged, full=None)


@dataclass(frozen=True)
class Vae:
    detection_keys: dict[str, Shape]
    """The state dict keys by which `comfy.sd.VAE` detects this architecture, with the shapes that it reads."""
    latents: tuple[Shape, Shape]
    overrides: Overrides = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The config in the file's metadata."""
    gain: float = 1
    """A factor on the kernels of a network without normalisation, whose output would otherwise vanish or saturate."""
    full: "Vae | None" = None


Entry = TypeVar("Entry", Denoiser, Vae)


def sized(table: dict[str, Entry], name: str, size: str) -> Entry:
    entry = {"tiny": table[name], "full": table[name].full}.get(size)
    if entry is None:
        raise ValueError(f"{name} has no size {size!r}")
    return entry
