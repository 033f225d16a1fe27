"""What one of our nodes keeps for one model, and the one place that decides between graphs and stock."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ..deploy.backends import choose
from ..deploy.call import Call
from ..deploy.context import Context, Policy
from ..deploy.proxy import Deployment
from ..deploy.report import Report
from ..engines.base import Engine
from ..graph.fallback import Fallback, Reason, first_line
from . import brief_runs, memory, status
from .models.family import Family
from .patches.block_call import TransformerCall
from .patches.slots import trust
from .settings import Settings
from .weights.version import weight_versions

log = logging.getLogger("onediff_comfy")

Accelerate = Callable[[Any, Settings], Any]

NO_DEEP_CACHE = "DeepCache is not applied"
_LEAST_ROOM = 256 << 20
_NO_ROOM = Reason("VRAM is too short for graphs, and at this size nothing is gained without them")

# Nodes run again whenever something before them changes, so what is built is kept with the model, not the node.
_deployments: weakref.WeakKeyDictionary[nn.Module, dict[Engine, Deployment]] = weakref.WeakKeyDictionary()


def or_stock(model: str) -> Callable[[Accelerate], Accelerate]:
    """Passes the stock model through on a fallback. The decorated function must change only its own clones."""

    def decorate(accelerate: Accelerate) -> Accelerate:
        @functools.wraps(accelerate)
        def guarded(stock: Any, settings: Settings) -> Any:
            try:
                status.begin(settings.node_id)
                return accelerate(stock, settings)
            except Fallback as fallback:
                report = Report(model, "stock", reasons={fallback.reason: set()})
            except (ImportError, AttributeError, TypeError) as error:
                report = Report(model, "stock", reasons={missing_hook(error): set()})
            if model == "UNet" and settings.boosters.deep_cache:
                report.notes.add(NO_DEEP_CACHE)
            status.track(report)
            status.publish(settings.node_id, report)
            return stock

        return guarded

    return decorate


def missing_hook(error: Exception) -> Reason:
    log.debug("A hook into ComfyUI is missing", exc_info=error)
    return Reason(f"this ComfyUI lacks something that onediff-comfy relies on: {first_line(error)}", "update both")


class Accelerator:
    def __init__(self, family: Family, settings: Settings, device: torch.device, dtype: torch.dtype) -> None:
        """It touches each hook that it will need, so that the node can still pass the model through."""
        import comfy.model_management as manager

        self.family, self.settings = family, settings
        self.engine = _engine(family, settings, torch.device(device), dtype)
        poll, call = manager.throw_exception_if_processing_interrupted, functools.partial(_block_call, family)
        self._policy = Policy(trust(), call, poll, self._show_progress, channels_last=True)
        self._report: Report | None = None
        self._run = weight_versions.run()
        self._line = ""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    @property
    def has_run(self) -> bool:
        """Whether the model was called during the execution of the current node."""
        return self._report is not None and self._run == weight_versions.run()

    @property
    def report(self) -> Report:
        if self._report is None or not self.has_run:
            self._report, self._run, self._line = Report(self.family.name, self.engine.name), weight_versions.run(), ""
            status.track(self._report)
        return self._report

    def call(
        self,
        root: nn.Module,
        method: Any,
        x: torch.Tensor,
        deployed: Callable[[Deployment], Any],
        stock: Callable[[], Any],
        *,
        version: Hashable,
        activations: Callable[[], float],
        needs_graphs: bool,
    ) -> Any:
        """Runs one call of `method`, a method of `root` whose input is `x`, through `deployed` or through `stock`.

        `activations` estimates the bytes that it needs free. With `needs_graphs`, a lack of room is a fallback.
        """
        subject, trust = f"the {self.family.name}'s forward", self._policy.trust
        reason = brief_runs.reason.get() or trust.check_method(root, method, subject)
        for helper in self.family.helpers():
            reason = reason or trust.check_function(helper, subject)
        if not self.has_run or self._run is None:  # Outside ComfyUI's executor, every call counts as a run's first.
            room = memory.allow(self.engine, x.device, activations())
            if needs_graphs and room < _LEAST_ROOM and self.engine.needs_room(x):
                reason = reason or _NO_ROOM
        elif _NO_ROOM in self.report.reasons:
            reason = _NO_ROOM
        if reason:
            self.fall_back(reason)
            return stock()
        deployments = _deployments.setdefault(root, {})
        if self.engine not in deployments:
            deployments[self.engine] = Deployment(Context(self.engine, self._policy, self.report), self.family.classify)
        context = deployments[self.engine].context
        context.policy, context.report, context.version = self._policy, self.report, version
        result = deployed(deployments[self.engine])
        self._publish()
        return result

    def fall_back(self, reason: Reason) -> None:
        self.report.fall_back(reason)
        self._publish()

    def note(self, text: str) -> None:
        self.report.notes.add(text)
        self._publish()

    def _show_progress(self, report: Report) -> None:
        self._line = f"{report.model} on {report.engine}: building, {report.recordings} kinds of block so far"
        status.show(self.settings.node_id, report.model, self._line)

    def _publish(self) -> None:
        if (line := self.report.line()) != self._line:
            self._line = line
            status.publish(self.settings.node_id, self.report)


def _engine(family: Family, settings: Settings, device: torch.device, dtype: torch.dtype) -> Engine:
    from comfy.cli_args import args

    engine = choose(settings.engine, device, dtype)
    memory.declare(engine, device)
    capture = not getattr(args, "disable_cuda_graphs", False)
    engine.prepare(dtype, transformers=bool(family.transformers), capture=capture)
    if family.transformers and (wanted := settings.boosters.quantization):
        if quantized := engine.quantized(wanted.linear_percentage, wanted.linear_density):
            return quantized
        status.say(settings.node_id, "Quantization runs exact: fp8 needs the cuda engine and an RTX 40 series or newer")
    return engine


def _block_call(family: Family, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return (TransformerCall if isinstance(module, family.transformers) else Call)(module, args, kwargs)
