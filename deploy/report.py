"""Reports what ran in graphs and what did not, over one run of one model."""

import math
import statistics
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..graph.fallback import Note, Reason

SLOWER_ON_CPU = "OneFlow on a CPU is slower than stock"
OUTSIDE = "some of its layers lie outside its lists of blocks"

Work = tuple[tuple[str, float], ...]
"""Pairs of a layer's path and its amount of arithmetic, all in the same arbitrary unit."""

_SPED_UP_SHARE, _PARTLY_SHARE = 0.9, 0.1
"""The shares of the arithmetic from which a model counts as sped up, and as partly sped up."""


class Verdict(Enum):
    SPED_UP = "sped up"
    PARTLY = "partly sped up"
    NOT = "not sped up"


def _outermost(paths: set[str]) -> set[str]:
    """Returns the paths that lie under no other, so that layers inside a block that fell back are not counted."""
    return {path for path in paths if not any(path[:i] in paths for i, letter in enumerate(path) if letter == ".")}


@dataclass
class Report:
    model: str
    engine: str
    recordings: int = 0
    """Blocks recorded and built during this run."""
    replays: int = 0
    """Block calls that the engine replayed."""
    joined: int = 0
    """Calls of the model that ran as a full graph."""
    reused: int = 0
    """Calls of the model that DeepCache shortened with the features of an earlier call."""
    converted: set[str] = field(default_factory=set)
    opaque: set[str] = field(default_factory=set)
    """Patches that ran as Python between subgraphs."""
    notes: set[str] = field(default_factory=set)
    reasons: dict[Reason, set[str]] = field(default_factory=dict)
    """The blocks that ran on stock code, by reason."""
    replayed: set[str] = field(default_factory=set)
    """The paths of the modules that ran in graphs."""
    found: set[str] = field(default_factory=set, repr=False)
    """The paths of the redirected blocks. Those that the model never calls are no part of its work."""
    called: dict[str, list[str]] = field(default_factory=dict)
    """For each replayed block, the paths of the layers inside it that ran their own code."""
    device: str = ""
    title: str | None = None
    """The model's name as shown to the user, if it differs from `model`."""
    calls: float = 0
    """Calls of the model. Only the ComfyUI nodes fill in this field and the ones below."""
    stock_calls: float = 0
    """Model calls that ran wholly on stock code. A small tile counts as a fraction of a call."""
    graphs_are_off: bool = False
    opaque_packs: set[str] = field(default_factory=set)
    """The packs, or lone files, that the opaque patches come from."""
    work: dict[str, Work] = field(default_factory=dict, repr=False)
    """The arithmetic per layer, for each method of the model that was called."""
    build_seconds: float = 0
    """The time of the calls in which something was recorded or captured."""
    step_seconds: list[float] = field(default_factory=list)
    """The time of each sampler step that was timed, which excludes those that built something."""

    def fall_back(self, reason: Reason, *blocks: str) -> None:
        self.reasons.setdefault(reason, set()).update(blocks)

    def ran_as_python(self, patch: str, pack: str | None) -> None:
        self.opaque.add(patch)
        if pack:
            self.opaque_packs.add(pack)

    def add(self, other: "Report") -> None:
        if self.engine == "stock":
            self.engine, self.device = other.engine, other.device
        self.recordings += other.recordings
        self.replays += other.replays
        self.joined += other.joined
        self.reused += other.reused
        self.converted |= other.converted
        self.opaque |= other.opaque
        self.opaque_packs |= other.opaque_packs
        self.notes |= other.notes
        self.replayed |= other.replayed
        self.called |= other.called
        self.found |= other.found
        self.calls += other.calls
        self.stock_calls += other.stock_calls
        self.graphs_are_off |= other.graphs_are_off
        self.work |= other.work
        self.build_seconds += other.build_seconds
        self.step_seconds += other.step_seconds
        for reason, blocks in other.reasons.items():
            self.fall_back(reason, *blocks)

    @property
    def fallbacks(self) -> dict[str, set[str]]:
        return {str(reason): blocks for reason, blocks in self.reasons.items()}

    @property
    def blocks(self) -> int:
        return len(_outermost(self.replayed.union(*self.reasons.values())))

    @property
    def in_graphs(self) -> int:
        """The number of blocks that never fell back."""
        return len(_outermost(self.replayed.union(*self.reasons.values())).difference(*self.reasons.values()))

    @property
    def work_in_graphs(self) -> float | None:
        """The share of the layers' arithmetic that ran in graphs, from 0 to 1, or None if it is unknown."""
        return self._share_of_work(dict.fromkeys(self.replayed, True))

    @property
    def work_in_called_layers(self) -> float:
        """The part of `work_in_graphs` in layers that ran their own code, such as quantised ones."""
        called = [f"{block}.{layer}" for block, layers in self.called.items() for layer in layers]
        return (called and self._share_of_work(dict.fromkeys(called, True))) or 0.0

    @property
    def verdict(self) -> Verdict:
        """A rating of how much of the model ran in graphs. Only a measurement against stock says how much faster."""
        share = self.work_in_graphs
        if not self.replays or self.is_slower_than_stock or (share is not None and share < _PARTLY_SHARE):
            return Verdict.NOT
        is_slowed = self.graphs_are_off or any(isinstance(note, Note) and note.costs_speed for note in self.notes)
        is_whole = share is None or share - self.work_in_called_layers >= _SPED_UP_SHARE
        return Verdict.SPED_UP if is_whole and not (self.reasons or is_slowed) else Verdict.PARTLY

    def _share_of_work(self, counted: dict[str, bool]) -> float | None:
        """Returns the share of work in layers whose innermost reported module is `counted` and never fell back."""
        fallen = set().union(*self.reasons.values())
        is_counted = dict.fromkeys(self.found - self.replayed) | dict.fromkeys(self.replayed, False) | counted
        is_counted |= dict.fromkeys(fallen, False)
        in_graphs = total = 0.0
        for path, amount in (layer for work in self.work.values() for layer in work):
            while path and path not in is_counted:
                path = path.rpartition(".")[0]
            if (counts := is_counted.get(path, False)) is not None:
                in_graphs, total = in_graphs + amount * counts, total + amount
        if not (self.replays and total):
            return None if self.replays else 0.0
        return in_graphs / total * (1 - self.stock_calls / max(self.calls, 1))

    @property
    def is_slower_than_stock(self) -> bool:
        return (self.engine, self.device) == ("oneflow", "cpu") and self.replays > 0

    @property
    def manner(self) -> str:
        """The status line's phrase for how the replayed blocks ran."""
        return "without CUDA graphs" if self.graphs_are_off else "in graphs"

    def share(self) -> str:
        """Formats the share of work. It rounds down, and never says 100% after a fallback."""
        percent = min(math.floor(100 * (self.work_in_graphs or 0)), 99 if self.reasons else 100)
        if called := math.ceil(100 * self.work_in_called_layers):
            fused = f"{percent}% of the work in fused blocks{', without CUDA graphs' * self.graphs_are_off}"
            return f"{fused}, but {min(called, percent)}% in layers that run as they are"
        if self.graphs_are_off:
            return f"{percent}% of the work replayed {self.manner}"
        return f"{percent}% of the work {self.manner if self.is_slower_than_stock else 'sped up'}"

    def block_counts(self) -> str:
        fallen = _outermost(set().union(*self.reasons.values()))
        parts = sum(any(path.startswith(f"{block}.") for path in self.replayed) for block in fallen)
        if parts and not self.in_graphs:
            return f"parts of {parts}/{self.blocks} blocks {self.manner}, {self.recordings} built"
        more = f" and parts of {parts} more" if parts else ""
        return f"{self.in_graphs}/{self.blocks} blocks{more} {self.manner}, {self.recordings} built"

    def times(self) -> list[str]:
        step = [f"{duration(statistics.fmean(self.step_seconds))} a step"] if self.step_seconds else []
        return step + ([f"{duration(self.build_seconds)} building"] if self.build_seconds else [])

    def line(self) -> str:
        if self.engine == "stock":
            return f"{self.title or self.model} runs as stock because " + "; ".join(
                [*self.fallbacks, *sorted(self.notes)]
            )
        parts = [self.block_counts()] if self.blocks else []
        if self.work:
            parts.insert(0, ", ".join([self.share(), *self.times()]))
        if self.converted:
            parts.append("converted: " + ", ".join(sorted(self.converted)))
        if self.opaque:
            parts.append("run as Python: " + ", ".join(sorted(self.opaque)))
        parts += sorted(self.notes)
        if self.replays and not (self.reasons or self.stock_calls) and (self.work_in_graphs or 1) < _SPED_UP_SHARE:
            parts.append(OUTSIDE)
        if self.is_slower_than_stock:
            parts.append(SLOWER_ON_CPU)
        parts += [f"stock because {reason}" for reason in self.fallbacks]
        return f"{self.title or self.model} on {self.engine}: " + "; ".join(parts)

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "engine": self.engine,
            "blocks": self.blocks,
            "in_graphs": self.in_graphs,
            "recordings": self.recordings,
            "replays": self.replays,
            "joined": self.joined,
            "reused": self.reused,
            "converted": sorted(self.converted),
            "opaque": sorted(self.opaque),
            "notes": sorted(self.notes),
            "fallbacks": {reason: sorted(blocks) for reason, blocks in self.fallbacks.items()},
            "work_in_graphs": self.work_in_graphs,
            "build_seconds": self.build_seconds,
        }


def duration(seconds: float) -> str:
    return f"{1000 * round(seconds, 4):.3g} ms" if seconds < 0.9994 else f"{seconds:.1f} s"
