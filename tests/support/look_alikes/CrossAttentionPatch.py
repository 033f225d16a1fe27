"""An image prompt, built like those of IPAdapter_plus, InstantID and PuLID."""

import torch
import torch.nn.functional as F

optimized_attention = None
"""The node sets it, once ComfyUI has started."""


class Attn2Replace:
    def __init__(self):
        self.callback, self.kwargs = [], []

    def __call__(self, q, k, v, extra_options):
        total = optimized_attention(q, k, v, extra_options["n_heads"])
        now = float(extra_options["sigmas"][0]) if "sigmas" in extra_options else 1e9
        for adapter, given in zip(self.callback, self.kwargs, strict=True):
            if given["sigma_end"] <= now <= given["sigma_start"]:
                total = total + adapter(total, q, k, v, extra_options, **given)
        return total


def tensor_to_size(rows, count):
    return rows[:1].expand(count, -1, -1)


def image_attention(total, q, k, v, options, *, ipadapter, module_key, weight, cond, uncond, mask, weight_type, **_):
    if isinstance(weight, dict):
        if options["transformer_index"] not in weight:
            return 0
        weight = weight[options["transformer_index"]]
    if weight_type == "weak output" and options["block"][0] == "output":
        weight = weight * 0.2
    if weight == 0:
        return 0
    each = q.shape[0] // len(options["cond_or_uncond"])
    tokens = torch.cat([tensor_to_size(uncond if kind else cond, each) for kind in options["cond_or_uncond"]])
    keys, values = (ipadapter.ip_layers.to_kvs[f"{module_key}_to_{part}_ip"](tokens) for part in "kv")
    added = optimized_attention(q, keys, values, options["n_heads"]) * weight
    if mask is not None:
        height, width = options["original_shape"][2:]
        shrink = round((height * width // q.shape[1]) ** 0.5)
        added = added * F.interpolate(mask[None], (height // shrink, width // shrink)).reshape(1, -1, 1)
    return added
