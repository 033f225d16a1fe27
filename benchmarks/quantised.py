"""Writes a stand-in as a Q8_0 file for the ComfyUI-GGUF pack, which brings the `gguf` package."""

from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

_BLOCK = 32


def write_q8_0(source: Path, target: Path) -> None:
    """The blocks' matrices are quantised, as in the published files."""
    writer = gguf.GGUFWriter(target, "flux")
    for name, tensor in load_file(source).items():
        if tensor.ndim != 2 or "blocks." not in name:
            writer.add_tensor(name, torch.atleast_1d(tensor).float().numpy())
            continue
        blocks = tensor.to("cuda" if torch.cuda.is_available() else "cpu").float().view(-1, _BLOCK)
        scales = blocks.abs().amax(1, keepdim=True) / 127
        parts = scales.half(), (blocks / scales).round().to(torch.int8)
        data = torch.cat([part.view(torch.uint8) for part in parts], 1).view(len(tensor), -1)
        writer.add_tensor(name, data.cpu().numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
