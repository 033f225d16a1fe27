"""The settings that a speed-up node passes to `host/`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeepCache:
    interval: int
    layer_id: int
    block_id: int
    start_step: int
    end_step: int


@dataclass(frozen=True)
class Quantization:
    linear_percentage: int
    linear_density: int


@dataclass(frozen=True)
class Boosters:
    """Lossy speed-ups. This is the value on a CUSTOM_BOOSTER socket."""

    deep_cache: DeepCache | None = None
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    node_id: str | None = None
    """The id of the node that shows the status."""
    boosters: Boosters = Boosters()
