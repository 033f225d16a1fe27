"""DeepCache: which steps run the whole UNet, and which call of a step may reuse which features.

A step here is one request from the sampler, with all the UNet calls that guidance, areas or tiles make of it. With the
default range nothing is read from the device, so the CPU can run ahead of it.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...deploy.report import Report
from ...graph.fallback import Note
from ..settings import DeepCache
from .shortcut import Features, Shortcut

_SCHEDULE = 1000


def deepest_fresh_block(settings: DeepCache, unet: Any) -> int:
    """Returns the last input block that runs on every step. The formula is onediff's, to keep old workflows valid."""
    levels, blocks = unet.num_res_blocks, len(unet.input_blocks)
    if not 0 <= settings.layer_id < len(levels):
        raise ValueError(f"DeepCache's cache_layer_id is {settings.layer_id}; this UNet takes 0 to {len(levels) - 1}.")
    first = sum(levels[: settings.layer_id]) + 1
    if not 0 <= settings.block_id < blocks - first:
        raise ValueError(
            f"DeepCache's cache_block_id is {settings.block_id}; "
            f"at cache_layer_id {settings.layer_id} this UNet takes 0 to {blocks - first - 1}."
        )
    return first + settings.block_id


class FeatureCache:
    def __init__(self, settings: DeepCache, unet: nn.Module) -> None:
        self._settings, self._depth = settings, deepest_fresh_block(settings, unet)
        self._sigmas: tuple[float, float] | None = None
        self.clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FeatureCache":
        return self

    def clear(self) -> None:
        self._features: dict[Hashable, Features] = {}
        self._steps = 0
        self._calls: Counter[Hashable] | None = None
        """The number of calls of each kind in this step, or None outside a cached step."""
        self.applied = False

    def start(self, patcher: Any) -> None:
        self.clear()
        start, end = self._settings.start_step, self._settings.end_step
        if (start, end) != (0, _SCHEDULE):
            sigma_at = patcher.get_model_object("model_sampling").percent_to_sigma
            self._sigmas = (sigma_at(end / _SCHEDULE), sigma_at(start / _SCHEDULE))

    def step(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Wraps one sampler step, as a PREDICT_NOISE wrapper, and drops the features when a refresh is due."""
        cached = self._sigmas is None or self._sigmas[0] <= float(sigma.max()) <= self._sigmas[1]
        if not cached or self._steps % self._settings.interval == 0:
            self._features.clear()
        self._steps = self._steps + 1 if cached else 0
        self._calls = Counter() if cached else None
        try:
            return executor(x, sigma, *args, **kwargs)
        finally:
            self._calls = None

    @contextmanager
    def call(self, proxy: nn.Module, control: Any, options: dict[str, Any], report: Report) -> Iterator[None]:
        """Applies DeepCache to one call of `proxy`."""
        patches = options.get("patches", {})
        # SUPIR starts counting the output blocks in such a patch, and picks its adapters by that count.
        if self._calls is None or patches.get("middle_block_after_patch"):
            yield
            return
        self.applied = True
        report.notes.add(Note(f"DeepCache (lossy) runs the whole UNet once in {self._settings.interval} steps"))
        kind = _kind(control, options)
        self._calls[kind] += 1
        shortcut = Shortcut(proxy, self._depth, control, self._features, (kind, self._calls[kind]))
        options["patches"] = shortcut.among(patches)
        try:
            yield
            report.reused += shortcut.was_taken
        finally:
            options["patches"] = patches


def _kind(control: Any, options: dict[str, Any]) -> Hashable:
    """Returns a key that distinguishes a step's calls. Calls with equal keys, such as tiles, are matched by order."""
    return (
        tuple(options.get("uuids", ())),
        tuple(options.get("cond_or_uncond", ())),
        tuple([(slot, *table) for slot, table in options.get("patches_replace", {}).items()]),
        tuple(getattr(options.get("context_window"), "index_list", ())),
        control is None,
    )
