"""What one of our nodes keeps for one model, and the one place that decides between graphs and stock."""

import functools
import gc
import logging
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..deploy.backends import choose
from ..deploy.call import Call
from ..deploy.context import Context, Policy
from ..deploy.proxy import Deployment
from ..deploy.report import Report
from ..deploy.source import WeightSource
from ..engines.base import Engine
from ..graph.fallback import Fallback, Reason, first_line
from . import memory, status
from .models.family import Family
from .patches import attention
from .patches.block_call import TransformerCall
from .patches.slots import trust
from .settings import Settings
from .weights.dynamic import LOADER_STATE, STREAMS, DynamicWeights
from .weights.version import weight_versions

log = logging.getLogger("onediff_comfy")

Accelerate = Callable[[Any, Settings], Any]

NO_DEEP_CACHE = "DeepCache is not applied"
_NO_ROOM = Reason("VRAM is too short for graphs, and at this size nothing is gained without them")

# Nodes run again whenever something before them changes, so what is built is kept with the model, not the node.
_deployments: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Deployment]] = weakref.WeakKeyDictionary()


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
        poll, call = (
            manager.throw_exception_if_processing_interrupted,
            functools.partial(_block_call, family, self.engine),
        )
        self._policy = Policy(
            trust(),
            call,
            poll,
            self._show_progress,
            channels_last=True,
            is_layer=family.is_layer,
            check_modules=attention.check_own_choice,
            any_size=True,
            loader_state=LOADER_STATE,
        )
        self._report: Report | None = None
        self._run = weight_versions.run()
        self._line, self._lacks_room = "", False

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
        dynamic: bool,
        activations: Callable[[], float],
        needs_graphs: bool,
        untrusted: Reason | None = None,
    ) -> Any:
        """Runs one call of `method`, a method of `root` whose input is `x`, through `deployed` or through `stock`.

        `dynamic` says that dynamic VRAM holds the weights. `activations` estimates the bytes that the call needs free.
        With `needs_graphs`, a lack of room for them can be a fallback. If `method` is `untrusted`, or found to be,
        `stock` runs it, and the blocks that it calls replay.
        """
        with ExitStack() as stack:
            try:
                if reason := untrusted or self._check_code(root, method):
                    self.report.fall_back(reason)
                    deployed = functools.partial(Deployment.call_untrusted, root=root, function=stock)
                if not self.has_run or self._run is None:  # Outside ComfyUI's executor, every call is a run's first.
                    room = memory.allow(self.engine, self.family.name, x.device, activations())
                    self._lacks_room = needs_graphs and not dynamic and memory.is_slower_than_stock(x, room)
                if self._lacks_room:
                    raise Fallback(_NO_ROOM)
                deployment = self._deployment(root, dynamic)
                deployment.context.version = self._acquire(stack, deployment.context.source, root, x, version)
            except Fallback as fallback:
                self.fall_back(fallback.reason)
            except (ImportError, AttributeError, KeyError, TypeError) as error:
                self.fall_back(missing_hook(error))
            else:
                if gc.isenabled():  # Building makes many objects, and a full collection takes up to a second.
                    gc.disable()
                    stack.callback(gc.enable)
                result = deployed(deployment)
                self._publish()
                return result
        return stock()

    def _check_code(self, root: nn.Module, method: Any) -> Reason | None:
        subject, trust = f"the {self.family.name}'s forward", self._policy.trust
        reasons = [trust.check_function(helper, subject) for helper in self.family.helpers()]
        return next(filter(None, [trust.check_method(root, method, subject), *reasons]), None)

    def _deployment(self, root: nn.Module, dynamic: bool) -> Deployment:
        deployments, key = _deployments.setdefault(root, {}), (self.engine, dynamic)
        if key not in deployments:
            source = DynamicWeights() if dynamic else WeightSource()
            context = Context(self.engine, self._policy, self.report, source=source)
            deployments[key] = Deployment(context, self.family.classify)
        context = deployments[key].context
        context.policy, context.report = self._policy, self.report
        return deployments[key]

    def _acquire(self, stack: ExitStack, source: Any, root: nn.Module, x: torch.Tensor, version: Hashable) -> Hashable:
        """Weights that stream cost more than our graphs gain, so the engine's memory goes first."""
        try:
            return stack.enter_context(source.acquire(root, x, version))
        except Fallback as fallback:
            if fallback.reason is not STREAMS or not memory.give_way(self.engine):
                raise
        source.allow_more_pages()
        return stack.enter_context(source.acquire(root, x, version))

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
    graphs = not any(getattr(args, flag, False) for flag in ("disable_cuda_graphs", "disable_comfy_compiler"))
    engine.prepare(dtype, transformers=bool(family.transformers), capturing=memory.capturing if graphs else None)
    if family.transformers and (wanted := settings.boosters.quantization):
        if quantized := engine.quantized(wanted.linear_percentage, wanted.linear_density):
            return quantized
        status.say(settings.node_id, "Quantization runs exact: fp8 needs the cuda engine and an RTX 40 series or newer")
    return engine


def _block_call(
    family: Family, engine: Engine, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    if isinstance(module, family.transformers):
        return TransformerCall(module, args, kwargs, engine)
    return Call(module, args, kwargs)
