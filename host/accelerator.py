"""What one of our nodes keeps for one model, and the one place that decides between graphs and stock."""

import functools
import logging
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..deploy.backends import choose
from ..deploy.block import TRANSIENT
from ..deploy.call import Call
from ..deploy.compiled import is_under_compile
from ..deploy.context import Context, Policy
from ..deploy.keyed_state import keyed_state_or_plain_call
from ..deploy.proxy import Deployment
from ..deploy.report import Report
from ..deploy.turns import turn
from ..engines.base import Engine
from ..graph.ephemerons import EphemeronTable, by_module
from ..graph.fallback import OUR_FAULT, TOO_SMALL, VRAM_IS_SHORT, Fallback, Note, Reason, first_line
from ..register_comfy import gguf
from . import allocations, memory, pace
from .models.family import Family
from .needs import require
from .patches import attention
from .patches.block_call import block_call
from .patches.slots import trust
from .settings import Settings
from .stack import in_one_chunk
from .status import timing, tracking
from .tokens import count_tokens
from .weights import layers, loader
from .weights.dynamic import LOADER_STATE, MERGES, STREAMS, DynamicLayers, DynamicWeights
from .weights.labels import LoadedWeights
from .weights.version import current_run

log = logging.getLogger("onediff_comfy")

Accelerate = Callable[[Any, Settings], Any]

_SLIPS = (ImportError, AttributeError, KeyError, TypeError)
"""What a mistake of ours raises while a model is hooked. It costs the speed-up, and not the picture."""

NO_DEEP_CACHE = Note("DeepCache is not applied")
_NO_FP8 = Note("Quantization is not applied: fp8 needs the cuda engine and an RTX 40 series card or newer")
_NO_GRAPHS = Reason(
    "a flag of ComfyUI switches CUDA graphs off, and at this size nothing is gained without them",
    summary="ComfyUI was started with --disable-cuda-graphs or --disable-comfy-compiler, which leaves "
    "nothing to gain at this size.",
)
_NO_BLOCKS = Reason(
    "none of its blocks was called as a module",
    "look for a node that compiles or replaces them",
    summary="This model was run in a way that bypasses OneDiff, perhaps by a node that compiles it.",
)
_TRAINING = Reason(
    "it is being trained, or gradients are switched on",
    summary="A node is training this model, which OneDiff leaves to ComfyUI.",
)
_NO_ROOM = Reason(
    "VRAM is too short for graphs, and at this size nothing is gained without them",
    "free some VRAM",
    summary=VRAM_IS_SHORT,
)
_QUICK_LAYERS = Reason(
    "its layers are another pack's, and at this size this GPU would only wait for our work between them",
    summary=TOO_SMALL,
)
_QUICK_BLOCKS = Reason(
    "it has a Python patch for every block, and at this size this GPU would only wait for the CPU", summary=TOO_SMALL
)
SMALL_TILE = Reason(
    "tiles that are too small to keep this GPU busy run as stock",
    summary="Small tiles ran at their usual speed, since this GPU would gain nothing on them.",
)
_NOTED = (MERGES, SMALL_TILE)
"""There is nothing to mend about these."""

# Nodes run again whenever something before them changes, so what is built is kept with the model, not the node.
_deployments: EphemeronTable[dict[Hashable, Deployment]] = by_module()
_running: set[tuple[int, int]] = set()
"""The thread and the network's table of children, for each call under way. A call from inside it needs no hook."""


def or_stock(model: str, title: str | None = None) -> Callable[[Accelerate], Accelerate]:
    """Passes the stock model through on a fallback. The decorated function must change only its own clones."""

    def decorate(accelerate: Accelerate) -> Accelerate:
        @functools.wraps(accelerate)
        def guarded(stock: Any, settings: Settings) -> Any:
            tracking.offer(settings.node_id, model)
            try:
                return accelerate(stock, settings)
            except Fallback as fallback:
                report = Report(model, "stock", reasons={fallback.reason: set()}, title=title)
            except _SLIPS as error:
                report = Report(model, "stock", reasons={_our_fault(error): set()}, title=title)
            if settings.boosters.deep_cache:
                report.notes.add(NO_DEEP_CACHE)
            if settings.boosters.quantization:
                report.notes.add(Note("Quantization is not applied"))
            tracking.track(settings.node_id, report)
            tracking.log_report(settings.node_id, report)
            return stock

        return guarded

    return decorate


def _our_fault(error: Exception) -> Reason:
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
        """A network that `may_idle` belongs to a patch, and need not be called at every step."""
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
            check_modules=attention.check_own_choice,
            any_size=True,
            is_repeated=family.name in ("UNet", "ControlNet"),
            loader_state=LOADER_STATE | family.labels,
            calls_layers=self.engine.live_layers,
            is_quantized=layers.is_quantized,
            layer_functions=layers.layer_functions,
            functions_of=layers.weight_functions,
            loader_code=loader.patching_code,
            critical_section=loader.Loading,
        )
        self._report: Report | None = None
        self._run = current_run()
        self._news: Hashable = None
        self._allowance = memory.NOTHING
        self._stock_for_the_run: Reason | None = None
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
            self._report.graphs_are_off = self.engine.graphs_are_off
            self._report.notes.update(_unapplied_boosters(self.family, self.settings, self.engine))
            self._run, self._news = current_run(), None
            tracking.track(self.settings.node_id, self._report)
        return self._report

    @in_one_chunk
    def call(
        self,
        root: nn.Module,
        x: torch.Tensor,
        stock: Callable[[], Any],
        *,
        version: Hashable,
        dynamic: bool,
        activations: Callable[[], float],
        needs_graphs: bool = False,
        conditioning: Mapping[str, Any] | None = None,
        patched_slots: Collection[str] = (),
        on_proxy: tuple[Any, Callable[[Deployment], Any]] | None = None,
        untrusted: Reason | None = None,
        name: str = "forward",
    ) -> Any:
        """Runs `stock`, which calls `root`'s method of that `name` on the input `x`, with its blocks redirected.

        `on_proxy` is that method, and a function that runs it on a proxy instead, unless it turns out `untrusted`.
        `dynamic` says that dynamic VRAM holds the weights. `activations` estimates the bytes that the call needs free.
        With `needs_graphs`, a call that can have none and would keep the GPU waiting is a fallback.
        So is one whose GPU would wait for the graph breaks of the opaque patches in `patched_slots`.
        Both depend on the tokens of `x` and of the reference images in `conditioning`.
        """
        if is_under_compile() or (running := (threading.get_ident(), id(root._modules))) in _running:
            return stock()
        with ExitStack() as stack:
            try:
                stack.enter_context(turn(x.device))
                if _is_training():
                    raise Fallback(_TRAINING)
                tokens = count_tokens(root, x, conditioning or {}) if needs_graphs else 0
                if not self.has_run or self._run is None:  # Outside ComfyUI's executor, every call is a run's first.
                    self._allowance = memory.allow(self.engine, self.family.name, root, x.device, activations())
                    refusals = {layer: reason for layer in root.modules() if (reason := gguf.refusal(layer))}
                    self.report.notes.update(map(_gguf_note, refusals.values()))
                    self._stock_for_the_run = (
                        self._why_the_gpu_waits(root, tokens, patched_slots, refusals) if needs_graphs else None
                    )
                if self._stock_for_the_run:
                    raise Fallback(self._stock_for_the_run)
                if on_proxy and (reason := untrusted or self._check_code(root, on_proxy[0])):
                    self.report.fall_back(reason)
                    on_proxy = None
                deployment = self._acquire(stack, root, x.new_empty(0, dtype=self.dtype), version, dynamic)
                if needs_graphs and not deployment.context.source.saves_host_time:
                    self._require_graphs(tokens)
                stack.enter_context(allocations.unrecorded())
                stack.enter_context(self.family.prepared(root))
            except Fallback as fallback:
                self.fall_back(fallback.reason)
            except _SLIPS as error:
                self.fall_back(_our_fault(error))
            else:
                _running.add(running)
                stack.callback(_running.remove, running)
                report = deployment.context.report
                stack.callback(tracking.set_building, self.settings.node_id, False)
                with timing.model_call(report), deployment.context.copies.one_call():
                    result = on_proxy[1](deployment) if on_proxy else deployment.call_redirected(root, stock)
                report.calls += 1
                report.notes.update(deployment.context.source.notes)
                if report.replays or report.reasons.keys() - {_NO_BLOCKS}:
                    report.reasons.pop(_NO_BLOCKS, None)  # A patch's network may be idle in the first steps.
                else:
                    report.fall_back(_NO_BLOCKS)
                self._stock_for_the_run = self._why_nothing_replays(report)
                if name not in report.work:  # The GPU is busy with the call in the meantime.
                    report.work[name] = self.family.work(root, name)
                self._log_news(report)
                return result
        return stock()

    def _why_nothing_replays(self, report: Report) -> Reason | None:
        """Redirecting blocks that all fall back only costs time, and keeps ComfyUI's allocation planner off."""
        is_idle = self._may_idle and _NO_BLOCKS in report.reasons
        if report.replays or is_idle or self.settings.boosters.deep_cache or report.reasons.keys() & TRANSIENT:
            return None
        return next(iter(report.reasons))

    def _why_the_gpu_waits(
        self, root: nn.Module, tokens: float, patched_slots: Collection[str], unconverted: Collection[nn.Module]
    ) -> Reason | None:
        if patched_slots and pace.waits_for_a_patch(root, tokens, self.device, self.family.is_block, patched_slots):
            return _QUICK_BLOCKS
        if pace.waits_for_foreign_layers(root, tokens, self.device, self._policy.trust, unconverted):
            return _QUICK_LAYERS
        return None

    def _require_graphs(self, tokens: float) -> None:
        if pace.has_few_tokens(tokens, self.device) and (self.engine.graphs_are_off or not self._allowance.graphs):
            raise Fallback(_NO_GRAPHS if self._allowance.graphs else _NO_ROOM)

    def _check_code(self, root: nn.Module, method: Any) -> Reason | None:
        subject, trust = f"the {self.family.name}'s forward", self._policy.trust
        reasons = [trust.check_function(helper, subject) for helper in self.family.helpers()]
        return next(filter(None, [trust.check_method(root, method, subject), *reasons]), None)

    def _acquire(
        self, stack: ExitStack, root: nn.Module, x: torch.Tensor, version: Hashable, paged: bool
    ) -> Deployment:
        """Weights that stream cost more than our graphs gain, so the engine's memory goes first."""
        kind = (DynamicLayers if self._allowance.streams else DynamicWeights) if paged else LoadedWeights
        deployments, key = _deployments.setdefault(root, {}), (self.engine, kind)
        if key not in deployments:
            context = Context(self.engine, self._policy, self.report, source=kind())
            deployments[key] = Deployment(context, self.family.classify)
        deployments[key].classify, context = self.family.classify, deployments[key].context
        if context.version != version:
            context.recorded.clear()
            if self._policy.is_repeated:  # Whether a capture pays depends on the size.
                context.gainless.clear()
        context.policy, context.report, context.version = self._policy, self.report, version
        try:
            stack.enter_context(context.source.acquire(root, x, version))
        except Fallback as fallback:
            if fallback.reason is not STREAMS or not isinstance(context.source, DynamicWeights):
                raise
            if memory.release_under_pressure(self.engine):
                context.source.allow_more_pages()
            else:
                self._allowance = memory.NOTHING
            return self._acquire(stack, root, x, version, paged)
        if kind is DynamicLayers:
            self.report.notes.add(Note(STREAMS.cause, STREAMS.summary, costs_speed=True))
        return deployments[key]

    def fall_back(self, reason: Reason, size: float = 1) -> None:
        """Reports a call of the model that runs wholly on stock code. A usual call has the `size` 1."""
        report = self.report
        if reason in _NOTED:
            report.notes.add(Note(reason.cause, reason.summary))
        else:
            report.fall_back(reason)
        report.calls, report.stock_calls = report.calls + size, report.stock_calls + size
        self._log_news(report)

    def note(self, text: str) -> None:
        self.report.notes.add(text)
        self._log_news(self.report)

    def _on_build(self, report: Report) -> None:
        timing.note_build()
        tracking.set_building(self.settings.node_id, True)

    def _log_news(self, report: Report) -> None:
        news = tuple(map(len, (report.replayed, report.reasons, report.notes, report.converted, report.opaque)))
        if news != self._news:
            self._news = news
            tracking.log_report(self.settings.node_id, report)


def _gguf_note(reason: Reason) -> str:
    text = f"GGUF layers run as Python because {reason}"
    return Note(text, reason.summary) if reason.summary else text


def _is_training() -> bool:
    """Nodes run without gradients. The flag also covers the no-grad forward passes of a checkpointed training step."""
    import comfy.model_management as manager

    return torch.is_grad_enabled() or getattr(manager, "in_training", False)


def _engine(family: Family, settings: Settings, device: torch.device, dtype: torch.dtype) -> Engine:
    from comfy.cli_args import args

    engine = choose(settings.engine, device, dtype)
    if engine.name not in family.engines:
        raise Fallback(
            f"the {engine.name} engine runs only Stable Diffusion's own models",
            summary="OneFlow runs only Stable Diffusion's own models. Others need an NVIDIA GPU, with engine "
            "set to auto.",
        )
    memory.declare(engine, device)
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
