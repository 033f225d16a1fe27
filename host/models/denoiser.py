"""Hooks the diffusion model through ComfyUI's wrappers.

An APPLY_MODEL wrapper redirects the blocks of the network, and of any network that a patch adds. Stable
Diffusion's UNet runs on a proxy instead, from a DIFFUSION_MODEL wrapper that makes itself the innermost one.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.model import full_graph
from ...deploy.model.compiled import COMPILED, is_compiled, is_under_compile
from ...deploy.model.proxy import Deployment
from ...graph.fallback import Fallback, Reason
from ..accelerator import NO_DEEP_CACHE, Accelerator, or_stock
from ..admission import Pacing, Request
from ..needs import require
from ..patches.between_blocks import stock_layout_for_untrusted
from ..patches.model_call import DenoiserCall
from ..patches.slots import opaque_block_slots
from ..settings import Boosters, Settings
from ..stack import in_one_chunk
from ..status import timing
from ..tokens import reference_latents
from ..vram import budget
from ..weights import pinning
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_version
from . import discover, sd_unet
from .deepcache import FeatureCache
from .family import FOREIGN_KIND, Family

_KEY = "onediff_comfy"
_NEVER_CALLED = Reason(
    "the sampler never called the model's own forward",
    "look for a node that compiles or replaces it",
    summary="Another node runs this model in its own way, so the sampler never reached OneDiff.",
)
_TORCH_COMPILE = Reason(
    "TorchCompileModel is applied too",
    "remove one of the two",
    summary="TorchCompileModel already compiles this model. Bypass that node to use OneDiff instead.",
)
_SEVERAL_GPUS = Reason(
    "the model is split over several GPUs",
    "use either the split or this node",
    summary="MultiGPU CFG Split runs this model on several GPUs, which OneDiff does not support.",
)
_EXTRA_NETWORK_IS_STOCK = "A second model or a model patch that this sampler uses keeps its usual speed."


@or_stock("UNet", "Model")
def accelerate(model: Any, settings: Settings) -> Any:
    from comfy.patcher_extension import CallbacksMP

    wrapper = hook(model, settings)
    require(model, "add_wrapper_with_key remove_wrappers_with_key add_callback_with_key remove_callbacks_with_key")
    clone = model.clone()
    for kind in list(clone.wrappers):
        clone.remove_wrappers_with_key(kind, _KEY)
    for kind, function in wrapper.by_type().items():
        clone.add_wrapper_with_key(kind, _KEY, function)
    for event, callback in ((CallbacksMP.ON_PRE_RUN, wrapper.before_run), (CallbacksMP.ON_CLEANUP, wrapper.after_run)):
        clone.remove_callbacks_with_key(event, _KEY)
        clone.add_callback_with_key(event, _KEY, callback)
    return clone


def hook(model: Any, settings: Settings) -> "Wrapper":
    from comfy.patcher_extension import WrapperExecutor, WrappersMP

    network = getattr(model, "model", model)  # Some packs send objects of their own through a MODEL socket.
    # The shared model keeps the object patches of the last clone that ran, which need not be this one's.
    root: Any = model.get_model_object("diffusion_model") if hasattr(network, "diffusion_model") else None
    if is_compiled(root):
        raise Fallback(COMPILED)
    if not isinstance(root, nn.Module):
        raise Fallback(f"{type(network).__name__} is not one of ComfyUI's own kinds of model", summary=FOREIGN_KIND)
    family = _family(root)
    require(WrappersMP, "DIFFUSION_MODEL APPLY_MODEL SAMPLER_SAMPLE PREDICT_NOISE")
    require(WrapperExecutor, "new_class_executor execute")
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    accelerator = Accelerator(family, settings, model.load_device, dtype)
    deep_cache = settings.boosters.deep_cache if family.has_skips else None
    cache = FeatureCache(deep_cache, root) if deep_cache and deep_cache.interval > 1 else None
    return Wrapper(accelerator, cache)


def _family(root: nn.Module) -> Family:
    return (
        unet
        if (unet := sd_unet.unet()).recognises(root)
        else discover.family_of(root, "UNet", "Model", runs_every_step=True)
    )


def _activations(model: Any, x: Tensor, conditioning: dict[str, Any]) -> float:
    """Returns ComfyUI's estimate of the bytes that a call needs, including its reference images."""
    return sum(model.memory_required(latent.shape) for latent in (x, *reference_latents(conditioning)))


def is_sped_up(model: Any) -> bool:
    from comfy.model_patcher import ModelPatcher

    return isinstance(model, ModelPatcher) and any(by_key.get(_KEY) for by_key in model.wrappers.values())


class Wrapper:
    def __init__(self, accelerator: Accelerator, cache: FeatureCache | None = None) -> None:
        self._accelerator, self._cache = accelerator, cache
        # Lossy boosters always run, so that low VRAM cannot change the picture.
        self.lossy = cache is not None or accelerator.engine.lossy
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._conflict: Reason | None = None
        self._dynamic = self._is_second = False
        self._patched_slots: set[str] = set()
        self._patchers: list[weakref.ref[Any]] = []
        """The ModelPatchers of networks that patches add, such as Z-Image's ControlNet."""
        self._extras: weakref.WeakKeyDictionary[nn.Module, Accelerator | str] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        return self

    def by_type(self) -> dict[str, Callable[..., Any]]:
        """Returns the functions to register, keyed by ComfyUI's wrapper type."""
        from comfy.patcher_extension import WrappersMP

        functions: dict[str, Any] = {
            WrappersMP.DIFFUSION_MODEL: self if self._accelerator.family.runs_on_proxy else None,
            WrappersMP.APPLY_MODEL: self.apply_model,
            WrappersMP.SAMPLER_SAMPLE: self.sample,
            WrappersMP.PREDICT_NOISE: self._cache.step if self._cache else None,
        }
        return {kind: function for kind, function in functions.items() if function}

    def before_run(self, patcher: Any) -> None:
        pinning.restore(patcher)
        self.start(patcher)

    def start(self, patcher: Any) -> None:
        """Reads the patcher when sampling starts, since patches added after our node are visible only then."""
        self._model, self._dynamic = weakref.ref(patcher.model), is_dynamic(patcher)
        self._patched_slots = opaque_block_slots(patcher.model_options.get("transformer_options", {}))
        if self._cache:
            self._cache.start(patcher)
        self._conflict = None
        if "torch_compile_kwargs" in patcher.model_options:
            self._conflict = _TORCH_COMPILE
        elif is_compiled(patcher.get_model_object("diffusion_model")):
            self._conflict = COMPILED
        elif patcher.get_additional_models_with_key("multigpu"):
            self._conflict = _SEVERAL_GPUS
        if self._conflict:
            self._accelerator.fall_back(self._conflict)
        self._patchers = list(map(weakref.ref, dict.fromkeys(patcher.model_patches_models())))

    @in_one_chunk
    def sample(
        self, executor: Any, guider: Any, sigmas: Any, extra_args: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The SAMPLER_SAMPLE wrapper. Times the steps, and completes the report if sampling finishes."""
        accelerator = self._accelerator
        # DeepCache's first step runs the full UNet, so a mean without it would overstate the speed-up.
        steps = timing.Steps(accelerator.device, with_first=self._cache is not None)

        def on_step(*step: Any, **named: Any) -> Any:
            steps.note_step()
            return callback(*step, **named) if callback else None

        samples = executor(guider, sigmas, extra_args, on_step, *args, **kwargs)
        if steps.count:
            if not accelerator.has_run:
                accelerator.fall_back(_NEVER_CALLED)
            if self._cache and not self._cache.applied:
                accelerator.note(NO_DEEP_CACHE)
            accelerator.report.step_seconds += steps.seconds()
        return samples

    def after_run(self, patcher: Any) -> None:
        if self._cache:
            self._cache.clear()

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._conflict or self._is_second or is_under_compile():
            return executor(*args, **kwargs)
        # Wrappers that were added after ours must still run, and they must run outside it.
        innermost = partial(self._forward, executor.class_obj, executor.original)
        rest = executor.new_class_executor(innermost, executor.class_obj, executor.wrappers, executor.idx + 1)
        return rest.execute(*args, **kwargs)

    @in_one_chunk
    def apply_model(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        model, run = executor.class_obj, partial(executor, x, *args, **kwargs)
        if self._conflict:
            return run()
        patchers = [each for weak in self._patchers if (each := weak())]
        networks = [(self._extra_accelerator(each.model, is_patch=True), each.model, each) for each in patchers]
        # DualModelGuider calls a second model with the wrappers of the first.
        self._is_second, root = self._model() not in (None, model), model.diffusion_model
        if self._is_second or not self._accelerator.family.runs_on_proxy:
            own = self._extra_accelerator(root, is_patch=False) if self._is_second else self._accelerator
            networks.append((own, root, model.current_patcher))
        with ExitStack() as stack:
            for accelerator, network, patcher in reversed(networks):
                if accelerator:
                    version, room = weight_version(patcher and patcher.model), partial(_activations, model, x, kwargs)
                    pacing = Pacing(kwargs, self._patched_slots if network is root else ())
                    request = Request(network, x, version, is_dynamic(patcher), room, pacing=pacing)
                    stack.enter_context(accelerator.running(request))
            return run()

    def _extra_accelerator(self, network: nn.Module, *, is_patch: bool) -> Accelerator | None:
        """Returns the accelerator of an extra network, which gets its own status line, or None if it runs as stock."""
        own = self._accelerator
        if network not in self._extras:
            try:
                settings = replace(own.settings, boosters=Boosters())
                if is_patch:
                    family = discover.family_of(network, "ControlNet", runs_every_step=True)
                else:
                    family = replace(_family(network), title="Second model")
                self._extras[network] = Accelerator(family, settings, own.device, own.dtype, may_idle=is_patch)
            except Fallback as fallback:
                self._extras[network] = f"a further network runs as stock: {fallback}"
        if isinstance(other := self._extras[network], str):
            own.report.fall_back(Reason(other, summary=_EXTRA_NETWORK_IS_STOCK))
            return None
        return other

    @in_one_chunk
    def _forward(self, root: nn.Module, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        try:
            arguments = self._accelerator.family.bind(args, kwargs)
        except Fallback as fallback:
            self._accelerator.fall_back(fallback.reason)
            return original(*args, **kwargs)

        request = Request(
            root,
            arguments["x"],
            weight_version(self._model()),
            self._dynamic,
            partial(budget.sampling_activations, arguments["x"], self._dynamic),
            pacing=None if self.lossy else Pacing(),
            proxy_method=original,
        )
        with self._accelerator.running(request) as deployment:
            if not deployment:
                return original(*args, **kwargs)
            # Samplers call `randn_like` on the result, and the values drawn depend on its strides.
            return self._run_on_proxy(deployment, root, original.__func__, arguments).contiguous()

    def _run_on_proxy(self, deployment: Deployment, root: nn.Module, forward: Any, arguments: dict[str, Any]) -> Tensor:
        report, call = deployment.context.report, None
        if self._accelerator.engine.full_graphs and not self._cache:
            with suppress(Fallback):
                call = DenoiserCall(root, forward, arguments, self._accelerator.engine)
        if call:
            return full_graph.run(deployment, call)
        proxy, options = deployment.proxy(root), arguments.get("transformer_options", {})
        shortcut = self._cache.call(proxy, arguments.get("control"), options, report) if self._cache else nullcontext()
        with stock_layout_for_untrusted(options, deployment.context), shortcut:
            return forward(proxy, **arguments)
