"""Our own small pack with the structure that the converter relies on in ComfyUI-GGUF. It unpacks with `gguf`.

Import it after ComfyUI has started.
"""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import gguf
import torch
import torch.nn.functional as F

TYPES = gguf.GGMLQuantizationType


class Labelled(torch.Tensor):
    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        vars(moved).update(vars(self))
        return moved

    @property
    def shape(self):
        return vars(self).get("tensor_shape", self.size())

    def detach(self):
        return self

    clone = detach


def unpack(data, kind):
    with torch._C.DisableTorchFunction():
        return torch.from_numpy(gguf.quants.dequantize(data.cpu().numpy(), kind)).to(data.device)


dequantize_functions = dict.fromkeys(TYPES, unpack)


def is_quantized(tensor):
    return getattr(tensor, "tensor_type", TYPES.F32) not in (TYPES.F32, TYPES.F16)


def dequantize_tensor(tensor, dtype):
    data = tensor.as_subclass(torch.Tensor)
    if not is_quantized(tensor):
        return data.to(dtype)
    return dequantize_functions[tensor.tensor_type](data, tensor.tensor_type).view(tensor.shape).to(dtype)


def move_patch_to_device(patches, device):
    return patches


class Layer(torch.nn.Module):
    comfy_cast_weights, dequant_dtype, patch_dtype = True, None, None

    def _load_from_state_dict(self, weights, prefix, *args):
        for name in ("weight", "bias"):
            if prefix + name in weights:
                setattr(self, name, torch.nn.Parameter(weights[prefix + name], requires_grad=False))

    def is_ggml_quantized(self):
        return is_quantized(self.weight)

    def get_weight(self, tensor, dtype):
        weight = dequantize_tensor(tensor, self.dequant_dtype or dtype).to(dtype)
        for patches, key in getattr(tensor, "patches", ()):
            weight = comfy.lora.calculate_weight(move_patch_to_device(patches, weight.device), weight, key)
        return weight

    def cast_bias_weight(self, x):
        return [
            each if each is None else self.get_weight(each.to(x.device), x.dtype) for each in (self.weight, self.bias)
        ]

    def forward_comfy_cast_weights(self, x):
        out = self.forward_ggml_cast_weights(x) if self.is_ggml_quantized() else super().forward_comfy_cast_weights(x)
        return out.as_subclass(torch.Tensor) if isinstance(out, Labelled) else out

    def forward_ggml_cast_weights(self, x):
        raise NotImplementedError


class Operations(comfy.ops.manual_cast):
    class Linear(Layer, comfy.ops.manual_cast.Linear):
        def forward_ggml_cast_weights(self, x):
            return F.linear(x, *self.cast_bias_weight(x))

    class Conv2d(Layer, comfy.ops.manual_cast.Conv2d):
        def forward_ggml_cast_weights(self, x):
            return self._conv_forward(x, *self.cast_bias_weight(x))

    class LayerNorm(Layer, comfy.ops.manual_cast.LayerNorm):
        pass

    class GroupNorm(Layer, comfy.ops.manual_cast.GroupNorm):
        pass


class Patcher(comfy.model_patcher.ModelPatcher):
    """It attaches a quantised weight's patches to the tensor, and never merges them."""

    def patch_weight_to_device(self, key, *args, **kwargs):
        if not is_quantized(weight := comfy.utils.get_attr(self.model, key)):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.patches = [(self.patches[key], key)] if key in self.patches else []

    def unpatch_model(self, device_to=None, unpatch_weights=True):
        for weight in filter(is_quantized, self.model.parameters() if unpatch_weights else ()):
            weight.patches = []
        return super().unpatch_model(device_to, unpatch_weights)

    def load(self, *args, force_patch_weights=False, **kwargs):
        return super().load(*args, force_patch_weights=True, **kwargs)


def load(path, dequant_dtype=None):
    reader, weights = gguf.GGUFReader(path), {}
    for stored in reader.tensors:
        shape = torch.Size(reader.get_field(f"comfy.gguf.orig_shape.{stored.name}").contents())
        tensor = torch.tensor(stored.data)
        tensor = (tensor if tensor.dtype == torch.uint8 else tensor.view(shape)).as_subclass(Labelled)
        tensor.tensor_type, tensor.tensor_shape = stored.tensor_type, shape
        weights[stored.name] = tensor
    Operations.Linear.dequant_dtype = dequant_dtype
    model = comfy.sd.load_diffusion_model_state_dict(weights, model_options={"custom_operations": Operations})
    return Patcher(model.model, model.load_device, model.offload_device)
