"""Turns ComfyUI's errors for a failed workflow into one message that names the node and the cause."""

from collections.abc import Iterator
from typing import Any

import folder_paths
import torch

from ..deploy.backends import NoEngine
from .errors import NodeError, RunnerError
from .model_files import folder_of, model_files
from .result import Outputs, Prompt, is_link, is_sampler

_NOT_THE_FILES_FAULT = (MemoryError, torch.cuda.OutOfMemoryError, NoEngine)


def invalid(prompt: Prompt, error: dict[str, Any] | None, node_errors: dict[str, Any]) -> RunnerError:
    """Returns the error for a workflow that failed validation, wholly or in part. It lists every invalid node."""
    errors = [
        NodeError(node_id, node["class_type"], _reasons(node["class_type"], node_errors[node_id]["errors"]))
        for node_id, node in prompt.items()
        if node_id in node_errors
    ]
    if errors:
        node_id, class_type, cause = errors[0].args
        return NodeError(node_id, class_type, "\n".join([cause, *map(str, errors[1:])]))
    assert error is not None
    if error["type"] == "prompt_no_outputs":
        return RunnerError("the workflow has no output node, such as SaveImage, so there is nothing to run")
    return RunnerError(f"{error['message']} {error['details']}".strip())


def _reasons(class_type: str, errors: list[dict[str, Any]]) -> str:
    return "; ".join(dict.fromkeys(_reason(class_type, error) for error in errors))


def _reason(class_type: str, error: dict[str, Any]) -> str:
    name, value = (error["extra_info"].get(key) for key in ("input_name", "received_value"))
    if error["type"] == "value_not_in_list" and (folder := folder_of(class_type, name)):
        return f"the model {value} is not in {folder_paths.get_folder_paths(folder)[0]}"
    return f"{error['message']}: {error['details']}"


def failed(prompt: Prompt, outputs: Outputs, node_id: str, cause: BaseException) -> RunnerError:
    """Returns the error for a node that raised `cause`, attributed to the loader where a model file is to blame."""
    if is_sampler(prompt[node_id]) and (mismatch := _controlnet_mismatch(prompt, outputs, node_id)):
        return mismatch
    message = f"{type(cause).__name__}: {str(cause).strip()}"
    inputs = prompt[node_id]["inputs"]
    # A loader returns None for a component that its file lacks, and the node that needs the component fails.
    for key, link in inputs.items():
        lacking = is_link(link) and link[0] in outputs and any(value is None for value in outputs[link[0]][link[1]])
        if lacking and (files := _files(prompt, link[0])):
            return NodeError(
                link[0], prompt[link[0]]["class_type"], f"{files} has no {key}, which node {node_id} needs"
            )
    is_loader = "Loader" in prompt[node_id]["class_type"] or not any(map(is_link, inputs.values()))
    if is_loader and (files := _files(prompt, node_id)) and not isinstance(cause, _NOT_THE_FILES_FAULT):
        message = f"cannot load {files}, which may be damaged or another kind of model: {message}"
    return NodeError(node_id, prompt[node_id]["class_type"], message)


def _files(prompt: Prompt, node_id: str) -> str:
    return " or ".join(file.name for file in model_files({node_id: prompt[node_id]}))


def _controlnet_mismatch(prompt: Prompt, outputs: Outputs, sampler: str) -> NodeError | None:
    """Detects a ControlNet for another model family, which otherwise fails in the sampler with a matmul shape error."""
    upstream = _upstream(prompt, sampler)
    values = [(node, value) for node in upstream for slot in outputs.get(node, ()) for value in slot]
    unets = (getattr(getattr(value, "model", None), "diffusion_model", None) for _, value in values)
    wanted = {dim for unet in unets for dim in _context_dims(unet)}
    for node_id, value in values:
        file = prompt[node_id]["inputs"].get("control_net_name")
        dims = set(_context_dims(getattr(value, "control_model", None)))
        if file and wanted and dims and not dims & wanted:
            return NodeError(
                node_id,
                prompt[node_id]["class_type"],
                f"the ControlNet {file} is for another family of models than the one that node {sampler} samples: "
                f"it takes text embeddings {min(dims)} wide, the model {min(wanted)}. Use one made for that model",
            )
    return None


def _upstream(prompt: Prompt, sampler: str) -> list[str]:
    """Returns the sampler and the nodes upstream of it, stopping at earlier samplers."""
    found = [sampler]
    for node_id in found:
        for link in filter(is_link, prompt[node_id]["inputs"].values()):
            if link[0] not in found and not is_sampler(prompt[link[0]]):
                found.append(link[0])
    return found


def _context_dims(network: Any) -> Iterator[int]:
    for name, layer in network.named_modules() if network is not None else ():
        if name.endswith("attn2.to_k"):
            yield layer.in_features
