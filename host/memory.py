"""The VRAM budget: what the engine may hold, with every threshold, and its entry in ComfyUI's memory manager."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..deploy.backends import ENGINES
from ..engines.base import Engine
from .headroom import unavailable
from .weights.dynamic import held_in_place, is_dynamic

_KEPT_FOR_GRAPHS = 768 << 20
"""Weight copies gain less than graphs, so they leave this much of the room free."""
_LEAST_FOR_GRAPHS = 256 << 20
_WORTH_A_REBUILD = 512 << 20
"""An engine that went without something starts afresh once a model finds this much more room."""
_ACTIVATIONS_PER_PIXEL = 12 << 10
"""Values for each latent pixel. It covers what ComfyUI wants free before it batches cond with uncond."""
_EVERYTHING = 1e29
"""ComfyUI asks for more bytes than this when it unloads for another reason than a shortage."""

_least_room: dict[tuple[str, str], float] = {}


class Allowance(NamedTuple):
    """What the engine may do with one model in one run."""

    nbytes: float
    """All that it may hold."""
    copies: float
    """The part of that which weight copies may take."""
    graphs: bool
    """Whether there is enough for graphs to pay."""
    streams: bool
    """Whether the model's weights do not fit beside its activations, so that pinning them would leave those no room."""


NOTHING = Allowance(0, 0, graphs=False, streams=True)


class _DynamicModel(NamedTuple):
    module: nn.Module
    buffer: Any
    in_this_run: bool
    """Whether the current node has loaded it."""


class OnediffGraphs(nn.Module):
    """ComfyUI prints this name when it unloads our memory."""


def declare(engine: Engine, device: torch.device) -> None:
    """Lists the engine among the loaded models.

    It is a separate entry, because ComfyUI never evicts what it is loading and would offload weights instead.
    """
    import comfy.model_management as manager

    entry, companion = _entry(engine.name, device)
    if not any(loaded.model is companion for loaded in manager.current_loaded_models):
        entry.model_load()
        entry.currently_used = False
        manager.current_loaded_models.append(entry)


@functools.cache
def _entry(name: str, device: torch.device) -> tuple[Any, Any]:
    """An entry of that list, and the patcher without weights to which it refers weakly."""
    import comfy.model_management as manager
    from comfy.model_patcher import ModelPatcher

    class Companion(ModelPatcher):
        def loaded_size(self) -> int:
            return ENGINES[name].held_memory()

        def model_size(self) -> int:
            # ComfyUI evicts partly loaded models first, and graphs are cheaper to make again than weights to reload.
            return self.loaded_size() + 1

        def partially_load(self, *args: Any, **kwargs: Any) -> int:
            return 0

        def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
            held = self.loaded_size()
            ENGINES[name].limit_memory(max(0, held - memory_to_free))
            return held - self.loaded_size()

        def detach(self, unpatch_all: bool = True) -> Any:
            if unpatch_all:
                ENGINES[name].release_memory()
            return self.model

    class Entry(manager.LoadedModel):
        def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
            if memory_to_free is not None and memory_to_free < _EVERYTHING:
                # ComfyUI's figure leaves out the pages that dynamic VRAM evicts by itself when they are needed.
                memory_to_free -= sum(each.buffer.loaded_size() for each in _dynamic_models(device))
                if memory_to_free <= 0:
                    return False
            return super().model_unload(memory_to_free, *args, **kwargs)

    companion = Companion(OnediffGraphs(), device, device)
    return Entry(companion), companion


def allow(engine: Engine, model: str, root: nn.Module, device: torch.device, activations: float) -> Allowance:
    """Limits the engine at the start of a run.

    Its room is what is free or evictable, less the run's own weights, its `activations` and the reserves. Dynamic
    VRAM serves the models in order, the denoiser first, so pinning those that fit takes nothing from those that stream.
    Whatever the engine held would add to their uploads, so beside them there is no room.
    """
    import comfy.model_management as manager

    declare(engine, device)
    models = _dynamic_models(device)
    room = engine.held_memory() + manager.get_free_memory(device) - manager.extra_reserved_memory() - activations
    room += sum(each.buffer.loaded_size() for each in models) - unavailable(device)
    fits = False
    for module, buffer, in_this_run in models:
        room -= buffer.offset if in_this_run else 0
        fits |= room >= 0 and root in (module, *module.children())
    nbytes = max(0, room)
    allowance = Allowance(nbytes, max(0, room - _KEPT_FOR_GRAPHS), room >= _LEAST_FOR_GRAPHS, room < 0 and not fits)
    key = engine.name, model
    if engine.was_denied_memory and nbytes > _least_room.get(key, nbytes) + _WORTH_A_REBUILD:
        engine.release_memory()
    _least_room[key] = min(nbytes, _least_room.get(key, nbytes)) if engine.was_denied_memory else nbytes
    engine.limit_memory(allowance.nbytes, allowance.copies)
    return allowance


def give_way(engine: Engine) -> bool:
    """Takes the engine's memory away for the rest of the run. False if it held too little to matter."""
    if engine.held_memory() < _LEAST_FOR_GRAPHS:
        return False
    engine.release_memory()
    return True


def sampling_activations(latent: torch.Tensor, dynamic: bool) -> int:
    """Under dynamic VRAM we cannot change how ComfyUI batches, so the real need counts, which is about half."""
    return latent.numel() // latent.shape[1] * latent.element_size() * _ACTIVATIONS_PER_PIXEL // (2 if dynamic else 1)


@contextmanager
def capturing(device: torch.device, nbytes: int) -> Iterator[None]:
    """Dynamic VRAM synchronises the device before it evicts, which would abort a capture.

    So `nbytes` are freed beforehand, from the models that this run does not use, and no page may go in the meantime.
    """
    models = _dynamic_models(device)
    for _, buffer, in_this_run in reversed(models):
        if nbytes and not in_this_run:
            free = torch.cuda.mem_get_info(device)[0] - unavailable(device)
            if (missing := nbytes + _LEAST_FOR_GRAPHS - free) > 0:
                buffer.free_memory(int(missing))
        buffer.set_watermark_limit(buffer.max_size)
    try:
        yield
    finally:
        for _, buffer, _ in models:
            buffer.set_watermark_limit(held_in_place.get(buffer, 0))


def _dynamic_models(device: torch.device) -> list[_DynamicModel]:
    """The one that was loaded last comes first, and is the last to lose pages."""
    import comfy.model_management as manager

    modules = dict.fromkeys(entry.model.model for entry in manager.current_loaded_models if is_dynamic(entry.model))
    return [
        _DynamicModel(module, module.dynamic_vbars[device], module.dynamic_pins[device]["active"])
        for module in modules
        if device in module.dynamic_vbars
    ]
