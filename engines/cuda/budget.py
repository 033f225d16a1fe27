"""Counts the device memory that the engine holds, and keeps it within the limits that the host sets."""

import math
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch

from ...graph.spec import Spec
from ..derived import DerivedWeights
from .plan import CUBLAS_SCRATCH
from .workspace import Workspace, trim

_CAPTURES_PER_WORKSPACE = 1000
"""Captures after which a workspace is rebuilt, because its memory pool fragments as sizes come and go."""


class CaptureOwner(Protocol):
    def release(self) -> None: ...


class Budget:
    def __init__(self) -> None:
        self.capture_owners: weakref.WeakSet[CaptureOwner] = weakref.WeakSet()
        self.denied = False
        self.largest_unkept = 0
        """The largest number of bytes of derived weights that one subgraph recomputes per call, for lack of a cache."""
        self._copies: weakref.WeakSet[DerivedWeights] = weakref.WeakSet()
        # A pool may not be used again once its last graph is gone, so the captures own their workspace.
        self._workspaces: weakref.WeakValueDictionary[torch.device, Workspace] = weakref.WeakValueDictionary()
        self._devices: set[torch.device] = set()
        self._limit = self._limit_for_copies = math.inf
        self._was_released = False

    @property
    def admits_captures(self) -> bool:
        return self._limit >= CUBLAS_SCRATCH

    def held(self) -> int:
        return sum(owner.nbytes for owner in (*self._copies, *self._workspaces.values()))  # type: ignore[attr-defined]

    def spare(self) -> float:
        return self._limit - self.held()

    def release(self) -> None:
        self._limit = self._limit_for_copies = 0
        self._reset()
        self._was_released = True
        self._trim()

    def limit(self, nbytes: float, copies: float) -> None:
        self._limit, self._limit_for_copies = nbytes, min(nbytes, copies)
        is_fragmented = any(workspace.captures >= _CAPTURES_PER_WORKSPACE for workspace in self._workspaces.values())
        if self.held() > nbytes or self._was_released or is_fragmented:
            self._reset()
        self._trim()

    def _reset(self) -> None:
        was_over = self.held() > self._limit
        for owner in list(self.capture_owners):
            owner.release()
        for derived in self._copies:
            derived.clear()
        self._workspaces.clear()
        self.denied, self.largest_unkept, self._was_released = False, 0, False
        if was_over:  # Dynamic VRAM asks the driver what is free, and torch's cache would count as used.
            torch.cuda.empty_cache()

    def _trim(self) -> None:
        """Trims the devices that have no workspace left. Dropping a model frees graphs without telling this class."""
        for device in self._devices.difference(self._workspaces):
            self._devices.remove(device)
            trim(device)

    def admit_copies(self, derived: DerivedWeights, nbytes: int) -> bool:
        self._copies.add(derived)
        return self._admit(nbytes, self._limit_for_copies)

    def admit_capture(self, specs: Sequence[Spec], temporaries: int) -> tuple[Workspace, int] | None:
        """Reserves memory for a capture. Returns the workspace and its growth in bytes, or None if over the limit."""
        device = specs[0].device
        workspace = self._workspaces.get(device) or Workspace(device)
        growth = workspace.missing(specs) + max(0, temporaries - workspace.temporaries)
        if not self._admit(growth, self._limit):
            return None
        workspace.captures += 1
        workspace.temporaries = max(workspace.temporaries, temporaries)
        self._workspaces[device] = workspace
        self._devices.add(device)
        return workspace, growth

    def _admit(self, nbytes: int, limit: float) -> bool:
        admitted = nbytes == 0 or self.held() + nbytes <= limit
        self.denied |= not admitted
        return admitted


budget = Budget()
