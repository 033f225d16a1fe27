"""Turns what ComfyUI says about a workflow that failed into one message that names the node and the cause."""

from collections.abc import Iterator
from typing import Any

import folder_paths

from .errors import NodeError, RunnerError
from .result import Outputs, Prompt, is_link, is_sampler

_MODEL_FOLDERS = {
    "ckpt_name": "checkpoints",
    "control_net_name": "controlnet",
    "lora_name": "loras",
    "vae_name": "vae",
    "unet_name": "diffusion_models",
}


def invalid(prompt: Prompt, error: dict[str, Any] | None, node_errors: dict[str, Any]) -> RunnerError:
    """For a workflow that the validator refused, wholly or in part. The other nodes' faults follow the first."""
    faults = [
        NodeError(node_id, node["class_type"], "; ".join(dict.fromkeys(map(_reason, node_errors[node_id]["errors"]))))
        for node_id, node in prompt.items()
        if node_id in node_errors
    ]
    if faults:
        faults[0].args = ("\n".join(map(str, faults)),)
        return faults[0]
    assert error is not None
    if error["type"] == "prompt_no_outputs":
        return RunnerError("the workflow has no output node, such as SaveImage, so there is nothing to run")
    return RunnerError(f"{error['message']} {error['details']}".strip())


def _reason(error: dict[str, Any]) -> str:
    name, value = (error["extra_info"].get(key) for key in ("input_name", "received_value"))
    if error["type"] == "value_not_in_list" and name in _MODEL_FOLDERS:
        return f"the model {value} is not in {folder_paths.get_folder_paths(_MODEL_FOLDERS[name])[0]}"
    return f"{error['message']}: {error['details']}"


def failed(prompt: Prompt, outputs: Outputs, node_id: str, cause: BaseException) -> RunnerError:
    """For a node that raised."""
    if is_sampler(prompt[node_id]) and (misfit := _misfit(prompt, outputs, node_id)):
        return misfit
    return NodeError(node_id, prompt[node_id]["class_type"], f"{type(cause).__name__}: {str(cause).strip()}")


def _misfit(prompt: Prompt, outputs: Outputs, sampler: str) -> NodeError | None:
    """A ControlNet of another family fails deep inside the sampler, with a message about matrix shapes."""
    upstream = _upstream(prompt, sampler)
    values = [(node, value) for node in upstream for slot in outputs.get(node, ()) for value in slot]
    unets = (getattr(getattr(value, "model", None), "diffusion_model", None) for _, value in values)
    wanted = {width for unet in unets for width in _text_widths(unet)}
    for node_id, value in values:
        file = prompt[node_id]["inputs"].get("control_net_name")
        widths = set(_text_widths(getattr(value, "control_model", None)))
        if file and wanted and widths and not widths & wanted:
            return NodeError(
                node_id,
                prompt[node_id]["class_type"],
                f"the ControlNet {file} is for another family of models than the one that node {sampler} samples: "
                f"it takes text embeddings {min(widths)} wide, the model {min(wanted)}. Use one made for that model",
            )
    return None


def _upstream(prompt: Prompt, sampler: str) -> list[str]:
    """The nodes that feed a sampler, up to the samplers before it."""
    found = [sampler]
    for node_id in found:
        for link in filter(is_link, prompt[node_id]["inputs"].values()):
            if link[0] not in found and not is_sampler(prompt[link[0]]):
                found.append(link[0])
    return found


def _text_widths(network: Any) -> Iterator[int]:
    for name, layer in network.named_modules() if network is not None else ():
        if name.endswith("attn2.to_k"):
            yield layer.in_features
