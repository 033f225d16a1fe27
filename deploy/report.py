"""What ran in graphs and what did not, over one run of one model."""

from dataclasses import dataclass, field
from typing import Any

from ..graph.fallback import Reason


def _outermost(paths: set[str]) -> set[str]:
    """The layers inside a block that fell back do not count as blocks."""
    return {path for path in paths if not any(path[:i] in paths for i, letter in enumerate(path) if letter == ".")}


@dataclass
class Report:
    model: str
    engine: str
    recordings: int = 0
    """Blocks recorded and built during this run."""
    replays: int = 0
    """Block calls that the engine answered."""
    joined: int = 0
    """Calls of the model that ran as a full graph."""
    converted: set[str] = field(default_factory=set)
    opaque: set[str] = field(default_factory=set)
    """Patches that ran as Python between graph pieces."""
    notes: set[str] = field(default_factory=set)
    reasons: dict[Reason, set[str]] = field(default_factory=dict)
    """The blocks that ran on stock code, by reason."""
    replayed: set[str] = field(default_factory=set)

    def fall_back(self, reason: Reason, *blocks: str) -> None:
        self.reasons.setdefault(reason, set()).update(blocks)

    def add(self, other: "Report") -> None:
        self.recordings += other.recordings
        self.replays += other.replays
        self.joined += other.joined
        self.converted |= other.converted
        self.opaque |= other.opaque
        self.notes |= other.notes
        self.replayed |= other.replayed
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
        """Blocks that never fell back."""
        return len(_outermost(self.replayed.union(*self.reasons.values())).difference(*self.reasons.values()))

    def line(self) -> str:
        if self.engine == "stock":
            return f"{self.model} runs as stock because " + "; ".join([*self.fallbacks, *sorted(self.notes)])
        parts = [f"{self.in_graphs}/{self.blocks} blocks in graphs, {self.recordings} built"] if self.blocks else []
        if self.converted:
            parts.append("converted: " + ", ".join(sorted(self.converted)))
        if self.opaque:
            parts.append("run as Python: " + ", ".join(sorted(self.opaque)))
        parts += sorted(self.notes)
        parts += [f"stock because {reason}" for reason in self.fallbacks]
        return f"{self.model} on {self.engine}: " + "; ".join(parts)

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "engine": self.engine,
            "blocks": self.blocks,
            "in_graphs": self.in_graphs,
            "recordings": self.recordings,
            "replays": self.replays,
            "joined": self.joined,
            "converted": sorted(self.converted),
            "opaque": sorted(self.opaque),
            "notes": sorted(self.notes),
            "fallbacks": {reason: sorted(blocks) for reason, blocks in self.fallbacks.items()},
        }
