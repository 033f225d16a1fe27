"""Accelerates each model at the point where ComfyUI calls it, for the duration of one prompt.

Nodes still pass on the objects that their loaders made, and we store nothing on those. A denoiser gets our wrappers in
the options of one sampling run. Any other model gets a hooked network for the duration of one call.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from ...graph.fallback import Fallback
from ...graph.swap import swapped
from ..accelerator import or_stock
from ..models import controlnet, denoiser, upscaler, vae
from ..models.hooked import Hook, hooked, is_hooked
from ..settings import Settings
from ..weights.version import current_run
from .patching import patched_attribute

_KEY = "onediff_comfy_switch"
_VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


class _ModelKind(NamedTuple):
    socket: str
    model: str
    title: str | None
    hook: Callable[[Any, Settings], Any]
    attribute: str = ""
    """The attribute of the model object that holds its network."""


_DENOISER = _ModelKind("MODEL", "UNet", "Model", denoiser.hook)
_CONTROLNET = _ModelKind("CONTROL_NET", "ControlNet", None, controlnet.hook, "control_model")
_VAE = _ModelKind("VAE", "VAE", None, vae.hook, "first_stage_model")
_UPSCALER = _ModelKind("UPSCALE_MODEL", "Upscaler", None, upscaler.hook, "_model")


class Switch:
    def __init__(self, settings: Settings, excluded: Mapping[str, str]) -> None:
        """`excluded` maps each socket type that the switch skips to the speed-up node that handles it."""
        self._settings, self._excluded = settings, excluded
        self._is_on = False
        self._previewing: set[int] = set()
        """The threads inside a sampler's callback. A preview's VAE is not part of the workflow, so it stays stock."""
        self._run: int | None = None
        self._hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The hooks made for the executing node, so that each model has one report. A stock model maps to None."""

    @contextmanager
    def on(self) -> Iterator[None]:
        import comfy.sampler_helpers
        import comfy.sd

        with ExitStack() as stack:
            prepare = self._wrap_prepare(comfy.sampler_helpers.prepare_model_patcher)
            stack.enter_context(patched_attribute(comfy.sampler_helpers, "prepare_model_patcher", prepare))
            methods = [(comfy.sd.VAE, name, _VAE) for name in _VAE_METHODS]
            if spandrel := sys.modules.get("spandrel"):
                methods.append((spandrel.ImageModelDescriptor, "__call__", _UPSCALER))
            for owner, name, kind in methods:
                if name in vars(owner):
                    stack.enter_context(patched_attribute(owner, name, self._wrap_method(getattr(owner, name), kind)))
            stack.callback(self._hooks.clear)
            stack.enter_context(swapped(self, "_is_on", True))
            yield

    def __deepcopy__(self, memo: dict[int, Any]) -> "Switch":
        return self

    @property
    def _is_active(self) -> bool:
        """Returns False while off, in a preview, and on threads that execute no node, such as a pack's routes."""
        return self._is_on and current_run() is not None and threading.get_ident() not in self._previewing

    def _wrap_prepare(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def prepared(model: Any, conds: Any, model_options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            result = prepare(model, conds, model_options, *args, **kwargs)
            if self._is_active:
                self._add_wrappers(model, model_options["transformer_options"].setdefault("wrappers", {}))
            return result

        return prepared

    def _add_wrappers(self, patcher: Any, wrappers: dict[str, Any]) -> None:
        """Inserts our wrappers first, as if a speed-up node came right after the loader."""
        from comfy.patcher_extension import WrappersMP

        ours: dict[str, list[Any]] = {WrappersMP.SAMPLER_SAMPLE: [self._sample]}
        if not denoiser.is_sped_up(patcher) and (wrapper := self._hook(_DENOISER, patcher, patcher)):
            wrapper.start(patcher)
            for kind, function in wrapper.by_type().items():
                ours.setdefault(kind, []).append(functools.partial(self._while_on, function))
        for kind, functions in ours.items():
            others = {key: each for key, each in wrappers.get(kind, {}).items() if key != _KEY}
            wrappers[kind] = {_KEY: functions, **others}

    def _while_on(self, wrapper: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(executor, *args, **kwargs) if self._is_on else executor(*args, **kwargs)

    def _sample(
        self, executor: Any, guider: Any, sigmas: Any, extra_args: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Hooks ControlNets, as a SAMPLER_SAMPLE wrapper: by then Control-LoRAs and packs have built their networks."""

        def on_step(*step: Any, **named: Any) -> Any:
            self._previewing.add(threading.get_ident())
            try:
                return callback(*step, **named)
            finally:
                self._previewing.discard(threading.get_ident())

        with ExitStack() as stack:
            for conds in guider.conds.values():
                for control in (cond.get("control") for cond in conds or ()):
                    while control is not None:
                        stack.enter_context(self._hooking(_CONTROLNET, control))
                        control = getattr(control, "previous_controlnet", None)
            return executor(guider, sigmas, extra_args, callback and on_step, *args, **kwargs)

    def _wrap_method(self, method: Callable[..., Any], kind: _ModelKind) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._hooking(kind, model):
                return method(model, *args, **kwargs)

        return call

    def _hooking(self, kind: _ModelKind, model: Any) -> AbstractContextManager[None]:
        network = getattr(model, "__dict__", {}).get(kind.attribute)
        if not self._is_active or is_hooked(network):
            return nullcontext()
        hook = self._hook(kind, model, type(model) if network is None else network)
        if not hook or network is None:
            return nullcontext()
        return patched_attribute(
            model, kind.attribute, hooked(network, Hook(hook.names, functools.partial(self._call, hook)))
        )

    def _call(self, hook: Hook, network: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook.run(network, name, method, *args, **kwargs) if self._is_on else method(*args, **kwargs)

    def _hook(self, kind: _ModelKind, model: Any, key: Any) -> Any:
        """Returns the model's hook. Returns None, and reports why, if the model runs as stock."""

        @or_stock(kind.model, kind.title)
        def make(model: Any, settings: Settings) -> Any:
            if node := self._excluded.get(kind.socket):
                raise Fallback(
                    f"the switch leaves this kind of model to {node}",
                    summary=f"The switch leaves this kind of model to your node {node}. Run this model through "
                    "that node, or use the switch without it.",
                )
            return kind.hook(model, settings)

        if self._run != current_run():
            self._run = current_run()
            self._hooks.clear()
        if key not in self._hooks:
            made = make(model, self._settings)
            self._hooks[key] = None if made is model else made
        return self._hooks[key]
