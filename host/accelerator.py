"""What one of our nodes keeps for one model: its engine, and the report of the run in progress."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..deploy.context import Context
from ..deploy.guards.trust import source_of
from ..deploy.proxy import Classify, Deployment
from ..deploy.report import Report
from ..engines.base import Engine
from . import brief_runs, memory, status
from .models.family import diffusion_cast, layer_caller, policy
from .settings import Settings
from .weights.version import weight_versions

_LEAST_ROOM = 256 << 20
_NO_ROOM = "VRAM is too short for graphs, and at this size nothing is gained without them"

# Nodes run again whenever something before them changes, so what is built is kept with the model, not the node.
_deployments: weakref.WeakKeyDictionary[nn.Module, dict[Engine, Deployment]] = weakref.WeakKeyDictionary()


class Accelerator:
    def __init__(self, model: str, settings: Settings, engine: Engine, cast: Classify) -> None:
        self.model, self.settings, self.engine, self._classify = model, settings, engine, cast
        self._policy = dataclasses.replace(policy(), on_build=self._show_progress)
        self._report: Report | None = None
        self._run = (
            weight_versions.run()
        )  # Also finds out now, while the node can still give up, whether ComfyUI can tell.
        self._line = ""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    @property
    def has_run(self) -> bool:
        """Whether the model was called during the execution of the current node."""
        return self._report is not None and self._run == weight_versions.run()

    @property
    def _is_first_call(self) -> bool:
        """Outside ComfyUI's executor nobody can tell, so every call is."""
        return not self.has_run or self._run is None

    @property
    def report(self) -> Report:
        if self._report is None or not self.has_run:
            self._report, self._run, self._line = Report(self.model, self.engine.name), weight_versions.run(), ""
            status.track(self._report)
        return self._report

    def objection(self, root: nn.Module, method: Any) -> str | None:
        """Why `method` should not conduct a proxy of `root`. It may be bound to the original, or keep state on it."""
        if reason := brief_runs.objection.get():
            return reason
        if getattr(method, "__self__", None) is not root:
            return f"another node replaced the {self.model}'s forward"
        owner = self._policy.stranger(source_of(method) or "")
        if not owner and self._classify is diffusion_cast():
            owner = self._policy.stranger(source_of(layer_caller()) or "")
        return owner and f"the {self.model}'s forward runs code from {owner}"

    def lack_of_room(self, latent: torch.Tensor) -> str | None:
        """An objection to a sampler's calls. The first one decides for the whole run."""
        if self._is_first_call:
            engine, activations = self.engine, memory.sampling_activations(latent)
            lacks = engine.needs_room(latent) and memory.allow(engine, latent.device, activations) < _LEAST_ROOM
        else:
            lacks = _NO_ROOM in self.report.fallbacks
        return _NO_ROOM if lacks else None

    def stand_aside(self, reason: str) -> None:
        self.report.fall_back(reason)
        self._publish()

    def note(self, text: str) -> None:
        self.report.notes.add(text)
        self._publish()

    @contextmanager
    def deployed(
        self, root: nn.Module, version: Hashable, device: torch.device, activations: Callable[[], float]
    ) -> Iterator[Deployment]:
        """Around one call of the model. `activations` estimates the bytes that the call needs free."""
        if self._is_first_call:
            memory.allow(self.engine, device, activations())
        deployments = _deployments.setdefault(root, {})
        if self.engine not in deployments:
            deployments[self.engine] = Deployment(Context(self.engine, self._policy, self.report), self._classify)
        context = deployments[self.engine].context
        context.policy, context.report, context.version = self._policy, self.report, version
        yield deployments[self.engine]
        self._publish()

    def _show_progress(self, report: Report) -> None:
        self._line = f"{self.model} on {report.engine}: building, {report.recordings} kinds of block so far"
        status.show(self.settings.node_id, self.model, self._line)

    def _publish(self) -> None:
        if (line := self.report.line()) != self._line:
            self._line = line
            status.publish(self.settings.node_id, self.report)
