"""Counts the device memory that the engine holds, and keeps it under a limit: weight copies go first, then graphs."""

import math
import weakref
from typing import Protocol

import torch

from ..derived import DerivedWeights
from .workspace import Workspace, trim

_KEPT_FOR_GRAPHS = 768 << 20
_WORTH_A_RETRY = 512 << 20
_CAPTURES_PER_WORKSPACE = 1000
"""A pool fragments as sizes come and go, so it is started afresh now and then."""


class Holder(Protocol):
    def release(self) -> None: ...


class Budget:
    def __init__(self) -> None:
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._copies: weakref.WeakSet[DerivedWeights] = weakref.WeakSet()
        # A pool may not be used again once its last graph is gone, so the captures own their workspace.
        self._workspaces: weakref.WeakValueDictionary[torch.device, Workspace] = weakref.WeakValueDictionary()
        self._devices: set[torch.device] = set()
        self._limit = math.inf
        self._denied_at = math.inf

    @property
    def short(self) -> bool:
        """Whether a request was denied for lack of memory."""
        return self._denied_at < math.inf

    def held(self) -> int:
        return sum(owner.nbytes for owner in (*self._copies, *self._workspaces.values()))  # type: ignore[attr-defined]

    def limit(self, nbytes: float) -> None:
        self._limit = nbytes
        if nbytes <= 0 or self.held() > nbytes or nbytes > self._denied_at + _WORTH_A_RETRY:
            self._release()
            for derived in self._copies:
                derived.clear()
            self._denied_at = math.inf
        self._trim_idle()  # Dropping a model frees its graphs without a call to this class.

    def admit_copies(self, derived: DerivedWeights, nbytes: int) -> bool:
        self._copies.add(derived)
        return nbytes == 0 or self._admit(nbytes + _KEPT_FOR_GRAPHS)

    def admit_capture(self, device: torch.device, edges: int, temporaries: int) -> Workspace | None:
        workspace = self._workspaces.get(device) or Workspace(device)
        if not self._admit(edges + max(0, temporaries - workspace.temporaries)):
            return None
        workspace.captures += 1
        workspace.temporaries = max(workspace.temporaries, temporaries)
        self._workspaces[device] = workspace
        self._devices.add(device)
        return workspace

    def renew_if_worn(self) -> None:
        if any(workspace.captures >= _CAPTURES_PER_WORKSPACE for workspace in self._workspaces.values()):
            self._release()

    def _admit(self, nbytes: int) -> bool:
        if self.held() + nbytes <= self._limit:
            return True
        self._denied_at = min(self._denied_at, self._limit)
        return False

    def _release(self) -> None:
        for holder in list(self.holders):
            holder.release()
        self._workspaces.clear()
        self._trim_idle()

    def _trim_idle(self) -> None:
        for device in self._devices.difference(self._workspaces):
            self._devices.remove(device)
            trim(device)


budget = Budget()
