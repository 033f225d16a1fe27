"""Traces a model upstream through a prompt, to find its files and the speed-up nodes that it passed through."""

from typing import Any

from .prompts import MODELS, Prompt, links, model_files, outputs_of, type_of

_SOCKETS = dict(zip(("UNet", "ControlNet", "VAE", "Upscaler"), MODELS, strict=True))
_OTHER_DATA = {*MODELS, "CLIP", "CLIP_VISION", "CONDITIONING", "IMAGE", "LATENT", "MASK", "AUDIO", "SIGMAS"}


class ModelSources:
    def __init__(self, prompt: Prompt) -> None:
        self._prompt, self._outputs = prompt, outputs_of({node["class_type"] for node in prompt.values()})

    def files(self, node_id: str, model: str) -> list[str]:
        """Returns the files from which the node's models of kind `model` were loaded, as far as the prompt shows."""
        seen: dict[str, list[str]] = {}
        pending = [node_id]
        while pending:
            if (key := pending.pop()) not in seen and key in self._prompt:
                seen[key] = [link[0] for link in self._model_links(key, model)]
                pending += seen[key]
        firsts = (key for key, sources in seen.items() if not sources and key != node_id)
        return sorted({file for key in firsts if (file := next(model_files(self._prompt[key]), None))})

    def chain(self, node_id: str, model: str) -> list[str]:
        """Returns the nodes that the model passed through, nearest first. At a merge it follows the first input."""
        found: list[str] = []
        while sources := [link[0] for link in self._typed_links(node_id, model) if link[0] not in found]:
            found.append(node_id := sources[0])
        return found

    def _typed_links(self, node_id: str, model: str) -> list[list[Any]]:
        inputs = dict(sorted(self._prompt[node_id].get("inputs", {}).items()))
        return [link for link in links({"inputs": inputs}) if self._type(link) == _SOCKETS[model]]

    def _model_links(self, node_id: str, model: str) -> list[list[Any]]:
        """Returns the node's links of the model's socket type, or else those that may wrap it, such as a guider."""
        given, own = links(self._prompt[node_id]), self._typed_links(node_id, model)
        if model == "ControlNet":
            own += [link for link in given if self._type(link) == "CONDITIONING"]
        is_loader = any(model_files(self._prompt[node_id]))
        return own or [link for link in given if not is_loader and self._type(link) not in _OTHER_DATA]

    def _type(self, link: list[Any]) -> str | None:
        return type_of(link, self._prompt, self._outputs)
