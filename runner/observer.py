"""Receives a run's events in place of ComfyUI's page, times nodes and sampler steps, and keeps the sampled latents."""

import html
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.samplers
import torch
from protocol import BinaryEventTypes

from ..graph.swap import swapped
from ..host.status.timing import Instant


class Observer:
    def __init__(self, on_node: Callable[[str], None]) -> None:
        self.statuses: dict[str, str] = {}
        self.node_seconds: dict[str, float] = {}
        self.sampled: dict[str, list[torch.Tensor]] = {}
        self._on_node = on_node
        self._node = ""
        self._started = time.perf_counter()
        self._steps: dict[str, list[list[Instant]]] = {}

    @contextmanager
    def watching(self, server: Any) -> Iterator[None]:
        # All sampling goes through the guider, even inside a node that returns no latent, such as a detailer.
        guider = comfy.samplers.CFGGuider
        with (
            swapped(server, "send_sync", self._receive),
            swapped(guider, "sample", self._watched(guider.sample)),
        ):
            yield
        self._enter("")

    def step_seconds(self) -> dict[str, list[float]]:
        return {
            node: [end.since(start) for instants in runs for start, end in itertools.pairwise(instants)]
            for node, runs in self._steps.items()
        }

    def _receive(self, event: str | int, data: Any, sid: str | None = None) -> None:
        if event == "executing":
            self._enter(data["display_node"])
            self._on_node(self._node)
        elif event == BinaryEventTypes.TEXT:
            end = 4 + int.from_bytes(data[:4], "big")
            self.statuses[data[4:end].decode()] = html.unescape(data[end:].decode())

    def _enter(self, node: str) -> None:
        now = time.perf_counter()
        if self._node:
            self.node_seconds[self._node] = self.node_seconds.get(self._node, 0.0) + now - self._started
        self._node, self._started = node, now

    def _watched(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def watched(
            guider: Any,
            noise: Any,
            latent_image: Any,
            sampler: Any,
            sigmas: Any,
            denoise_mask: Any = None,
            callback: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            instants = [_now()]
            self._steps.setdefault(self._node, []).append(instants)

            def step(*step_args: Any) -> None:
                if callback:
                    callback(*step_args)
                instants.append(_now())

            latent = sample(guider, noise, latent_image, sampler, sigmas, denoise_mask, step, *args, **kwargs)
            self.sampled.setdefault(self._node, []).extend(part.cpu() for part in _parts(latent))
            return latent

        return watched


def _parts(latent: Any) -> list[torch.Tensor]:
    """Splits a nested latent, such as video with audio, into plain tensors."""
    return list(latent.unbind()) if latent.is_nested else [latent]


def _now() -> Instant:
    return Instant(comfy.model_management.get_torch_device())
