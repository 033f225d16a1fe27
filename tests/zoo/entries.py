"""What the zoo's tables are made of."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

Shape = tuple[int, ...]
Latent = Shape | list[Shape]
"""A list is a nested latent, such as video with audio."""
Overrides = dict[str, dict[str, Any]]
"""By a class's dotted path under `comfy`, arguments that replace those its constructor is called with."""


@dataclass(frozen=True)
class Axis:
    """A length that follows one axis of the latent."""

    index: int
    times: float = 1
    plus: int = 0


T, H, W = Axis(-3), Axis(-2), Axis(-1)


@dataclass(frozen=True)
class Seeded:
    """A conditioning tensor. `vision` is noise in the form of a CLIP vision output."""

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
    """The latents of an image model that uses a video VAE."""
    return videos(channels, (1, 1))


@dataclass(frozen=True)
class Denoiser:
    unet_config: dict[str, Any]
    """It is laid over the `unet_config` and `unet_extra_config` of the class in `comfy.supported_models`."""
    latents: tuple[Latent, Latent]
    context: Shape = TEXT
    conditioning: dict[str, Any] = field(default_factory=dict)
    """The conditioning's other entries. Each `Seeded`, alone or in a list, becomes a tensor."""
    keeps_first_frame: bool = False
    """The latent has a noise mask, as in image to video, which gives each frame its own timestep."""
    starts_empty: bool = False
    """The latent is zeros, because the family's latent format would change the shape of any other."""
    outer_weights: dict[str, Shape] = field(default_factory=dict)
    """Weights that a checkpoint holds beside the network's."""
    overrides: Overrides = field(default_factory=dict)
    full: "Denoiser | None" = None
    """The real widths and input sizes, with few blocks."""

    def but(self, conditioning: dict[str, Any] | None = None, **config: Any) -> "Denoiser":
        """A relative with more conditioning or a changed config."""
        merged = self.conditioning | (conditioning or {})
        return replace(self, unet_config=self.unet_config | config, conditioning=merged, full=None)


@dataclass(frozen=True)
class Vae:
    marks: dict[str, Shape]
    """The keys by which `comfy.sd.VAE` knows this kind, with the sizes that it reads from them."""
    latents: tuple[Shape, Shape]
    overrides: Overrides = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The config in the file's metadata."""
    gain: float = 1
    """It scales the kernels of a network without normalisation, whose output would fade or saturate."""
    full: "Vae | None" = None


Entry = TypeVar("Entry", Denoiser, Vae)


def sized(table: dict[str, Entry], name: str, size: str) -> Entry:
    entry = {"tiny": table[name], "full": table[name].full}.get(size)
    if entry is None:
        raise ValueError(f"{name} has no size {size!r}")
    return entry
