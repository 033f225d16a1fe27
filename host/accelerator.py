"""Runs the calls of one model for one of our nodes, and keeps its report. `admission.py` decides which calls."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..deploy.backends import choose
from ..deploy.call import Call
from ..deploy.context import Context, Policy
from ..deploy.keyed_state import keyed_state_or_plain_call
from ..deploy.model.compiled import is_under_compile
from ..deploy.model.proxy import Deployment
from ..deploy.model.turns import turn
from ..deploy.report import Report
from ..engines.base import Engine
from ..graph.ephemerons import EphemeronTable, by_module
from ..graph.fallback import OUR_FAULT, Fallback, Note, Reason, first_line
from .admission import Admission, Request, check_inference
from .models.family import Family
from .needs import require
from .patches import attention
from .patches.block_call import block_call
from .patches.slots import trust
from .settings import Settings
from .status import timing, tracking
from .vram import allocations, budget
from .weights import layers, loader
from .weights.dynamic import LOADER_STATE, MERGES, STREAMS, DynamicLayers, DynamicWeights
from .weights.labels import LoadedWeights
from .weights.version import current_run

log = logging.getLogger("onediff_comfy")

Accelerate = Callable[[Any, Settings], Any]

_INTERNAL_ERRORS = (ImportError, AttributeError, KeyError, TypeError)
"""Exceptions that a bug in this pack raises while it hooks a model. They cost the speed-up, not the picture."""

NO_DEEP_CACHE = Note("DeepCache is not applied")
_NO_FP8 = Note("Quantization is not applied: fp8 needs the cuda engine and an RTX 40 series card or newer")
_NO_BLOCKS = Reason(
    "none of its blocks was called as a module",
    "look for a node that compiles or replaces them",
    summary="This model was run in a way that bypasses OneDiff, perhaps by a node that compiles it.",
)
SMALL_TILE = Reason(
    "tiles that are too small to keep this GPU busy run as stock",
    summary="Small tiles ran at their usual speed, since this GPU would gain nothing on them.",
)
_SHOWN_AS_NOTES = (MERGES, SMALL_TILE)
"""Reasons shown as notes, because the user cannot act on them."""

# Nodes run again whenever something before them changes, so deployments are stored on the model, not the node.
_deployments: EphemeronTable[dict[Hashable, Deployment]] = by_module()
_running: set[tuple[int, int]] = set()
"""The (thread id, id of `network._modules`) of each call in progress, so that a nested call is not hooked again."""


def or_stock(model: str, title: str | None = None) -> Callable[[Accelerate], Accelerate]:
    """Decorates a function that accelerates a model, so that a fallback is reported and returns the stock model.

    The decorated function must modify only its own clones.
    """

    def decorate(accelerate: Accelerate) -> Accelerate:
        @functools.wraps(accelerate)
        def guarded(stock: Any, settings: Settings) -> Any:
            tracking.offer(settings.node_id, model)
            try:
                return accelerate(stock, settings)
            except Fallback as fallback:
                report = Report(model, "stock", reasons={fallback.reason: set()}, title=title)
            except _INTERNAL_ERRORS as error:
                report = Report(model, "stock", reasons={_internal_error_reason(error): set()}, title=title)
            if settings.boosters.deep_cache:
                report.notes.add(NO_DEEP_CACHE)
            if settings.boosters.quantization:
                report.notes.add(Note("Quantization is not applied"))
            tracking.track(settings.node_id, report)
            tracking.log_report(settings.node_id, report)
            return stock

        return guarded

    return decorate


def _internal_error_reason(error: Exception) -> Reason:
    log.debug("onediff-comfy failed", exc_info=error)
    return Reason(
        f"onediff-comfy failed with {type(error).__name__}: {first_line(error)}",
        "please report this",
        summary=OUR_FAULT,
    )


class Accelerator:
    def __init__(
        self, family: Family, settings: Settings, device: torch.device, dtype: torch.dtype, *, may_idle: bool = False
    ) -> None:
        """Set `may_idle` for a network that belongs to a patch, and so may not be called at every step."""
        import comfy.model_management as manager

        require("comfy_execution.utils", "get_executing_context current_executing_context")
        require(manager, "current_loaded_models LoadedModel extra_reserved_memory InterruptProcessingException")
        self.family, self.settings, self.device = family, settings, torch.device(device)
        self.engine, self.dtype = _engine(family, settings, self.device, dtype), dtype
        self._policy = Policy(
            trust(),
            functools.partial(_block_call, family, self.engine),
            manager.throw_exception_if_processing_interrupted,
            (manager.InterruptProcessingException,),
            self._on_build,
            channels_last=True,
            is_block=family.is_block,
            is_part=family.is_part,
            ignores_training=family.ignores_training,
            check_modules=attention.check_checkpoint_attention,
            may_restart=True,
            is_repeated=family.runs_every_step,
            loader_state=LOADER_STATE | family.labels,
            calls_layers=self.engine.calls_layers,
            is_quantized=layers.is_quantized,
            layer_functions=layers.layer_functions,
            functions_of=layers.weight_functions,
            loader_code=loader.patching_code,
            critical_section=loader.Loading,
        )
        self._report: Report | None = None
        self._run = current_run()
        self._logged_counts: Hashable = None
        self._admission = Admission(family, self.engine, self.device, self._policy.trust)
        self._may_idle = may_idle

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    @property
    def has_run(self) -> bool:
        """Whether the model was called during the execution of the current node."""
        return self._report is not None and self._run == current_run()

    @property
    def report(self) -> Report:
        if self._report is None or not self.has_run:
            self._report = Report(self.family.name, self.engine.name, device=self.device.type, title=self.family.title)
            self._report.notes.update(_unapplied_boosters(self.family, self.settings, self.engine))
            self._run, self._logged_counts = current_run(), None
            tracking.track(self.settings.node_id, self._report)
        return self._report

    @contextmanager
    def running(self, request: Request) -> Iterator[Deployment | None]:
        """Wraps one model call, and yields the deployment if the caller should run the model on a proxy.

        Otherwise it yields None and the caller runs the model's own code. Its blocks are then redirected to us, unless
        the call is left to stock.
        """
        key = threading.get_ident(), id(request.root._modules)
        with ExitStack() as stack:
            deployment = None if is_under_compile() or key in _running else self._admit(stack, request)
            if deployment is None:
                stack.close()
                yield None
                return
            _running.add(key)
            stack.callback(_running.remove, key)
            stack.callback(tracking.set_building, self.settings.node_id, False)
            with timing.model_call(deployment.context.report), deployment.context.copies.one_call():
                if self._runs_on_proxy(request):
                    yield deployment
                else:
                    with deployment.redirecting(request.root), self.family.measuring(request.root, request.method):
                        yield None
            self._finish(request, deployment.context)

    def _admit(self, stack: ExitStack, request: Request) -> Deployment | None:
        """Acquires the call's resources on `stack`, or reports why the call is left to stock and returns None."""
        try:
            stack.enter_context(turn(request.x.device))
            check_inference()
            if not self.has_run or self._run is None:  # Outside ComfyUI's executor, every call is a run's first.
                self._admission.start_run(request, self.report)
            self._admission.check_run()
            deployment = self._acquire(stack, request)
            if not deployment.context.source.saves_cpu_time:
                self._admission.check_graphs(request)
            stack.enter_context(allocations.unrecorded())
            stack.enter_context(self.family.prepared(request.root))
            return deployment
        except Fallback as fallback:
            self.fall_back(fallback.reason)
        except _INTERNAL_ERRORS as error:
            self.fall_back(_internal_error_reason(error))
        return None

    def _runs_on_proxy(self, request: Request) -> bool:
        if request.proxy_method is None:
            return False
        if reason := self._admission.reason_against_proxy(request):
            self.report.fall_back(reason)
        return reason is None

    def _finish(self, request: Request, context: Context) -> None:
        report = context.report
        report.calls += 1
        report.notes.update(context.source.notes)
        if report.replays or report.reasons.keys() - {_NO_BLOCKS}:
            report.reasons.pop(_NO_BLOCKS, None)  # A patch's network may be idle in the first steps.
        else:
            report.fall_back(_NO_BLOCKS)
        if not (self.settings.boosters.deep_cache or (self._may_idle and _NO_BLOCKS in report.reasons)):
            self._admission.stop_if_nothing_replays(report)
        if request.method not in report.work:  # This estimate overlaps with the call's GPU work.
            report.work[request.method] = self.family.work(request.root, request.method)
        self._log_if_changed(report)

    def _acquire(self, stack: ExitStack, request: Request) -> Deployment:
        """Pins the weights and returns their deployment.

        If the weights would have to stream, the engine first frees its own memory, because resident weights gain more.
        """
        root, version, streams = request.root, request.version, self._admission.allowance.streams
        kind = (DynamicLayers if streams else DynamicWeights) if request.dynamic else LoadedWeights
        deployments, key = _deployments.setdefault(root, {}), (self.engine, kind)
        if key not in deployments:
            context = Context(self.engine, self._policy, self.report, source=kind())
            deployments[key] = Deployment(context, self.family.classify)
        deployments[key].classify, context = self.family.classify, deployments[key].context
        if context.version != version:
            context.recorded.clear()
            if self._policy.is_repeated:  # Whether a capture pays depends on the size.
                context.unprofitable.clear()
        context.policy, context.report, context.version = self._policy, self.report, version
        try:
            stack.enter_context(context.source.acquire(root, request.x.new_empty(0, dtype=self.dtype), version))
        except Fallback as fallback:
            if fallback.reason is not STREAMS or not isinstance(context.source, DynamicWeights):
                raise
            if budget.release_under_pressure(self.engine):
                context.source.allow_more_pages()
            else:
                self._admission.allowance = budget.NOTHING
            return self._acquire(stack, request)
        if kind is DynamicLayers:
            self.report.notes.add(Note(STREAMS.cause, STREAMS.summary, costs_speed=True))
        return deployments[key]

    def fall_back(self, reason: Reason, size: float = 1) -> None:
        """Reports a model call that runs entirely on stock code. `size` is its weight relative to a normal call."""
        report = self.report
        if reason in _SHOWN_AS_NOTES:
            report.notes.add(Note(reason.cause, reason.summary))
        else:
            report.fall_back(reason)
        report.calls, report.stock_calls = report.calls + size, report.stock_calls + size
        self._log_if_changed(report)

    def note(self, text: str) -> None:
        self.report.notes.add(text)
        self._log_if_changed(self.report)

    def _on_build(self, report: Report) -> None:
        timing.note_build()
        tracking.set_building(self.settings.node_id, True)

    def _log_if_changed(self, report: Report) -> None:
        counts = tuple(map(len, (report.replayed, report.reasons, report.notes, report.converted, report.opaque)))
        if counts != self._logged_counts:
            self._logged_counts = counts
            tracking.log_report(self.settings.node_id, report)


def _engine(family: Family, settings: Settings, device: torch.device, dtype: torch.dtype) -> Engine:
    from comfy.cli_args import args

    engine = choose(settings.engine, device, dtype)
    if engine.name not in family.engines:
        raise Fallback(
            f"the {engine.name} engine runs only Stable Diffusion's own models",
            summary="OneFlow runs only Stable Diffusion's own models. Others need an NVIDIA GPU, with engine "
            "set to auto.",
        )
    budget.declare(engine, device)
    graphs = not any(getattr(args, flag, False) for flag in ("disable_cuda_graphs", "disable_comfy_compiler"))
    engine.prepare(timing.capturing if graphs else None)
    if family.takes_fp8 and (wanted := settings.boosters.quantization):
        return engine.quantized(wanted.linear_percentage, wanted.linear_density) or engine
    return engine


def _unapplied_boosters(family: Family, settings: Settings, engine: Engine) -> list[str]:
    notes: list[str] = [NO_DEEP_CACHE] if settings.boosters.deep_cache and not family.has_skips else []
    if settings.boosters.quantization and not engine.lossy:
        notes.append(_NO_FP8 if family.takes_fp8 else Note(f"Quantization is not applied to a {family.name}"))
    return notes


def _block_call(
    family: Family, engine: Engine, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    plain = keyed_state_or_plain_call if family.call is Call else family.call
    return block_call(module, args, kwargs, engine) or plain(module, args, kwargs)
