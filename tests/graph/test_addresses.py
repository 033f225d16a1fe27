import pytest
import torch

from onediff_comfy.graph.addresses import Mirror
from support.blocks import DEVICE


def draw(shape, dtype):
    return (1 + torch.rand(shape)).to(DEVICE, dtype)


@pytest.mark.parametrize("lengths", [(8, 64), (3, 1, 10)], ids=["whole words", "odd bytes"])
def test_mirror_copies_its_tensors_and_nothing_around_them(lengths):
    originals = [draw(length, torch.float16) for length in lengths]
    buffers = [torch.zeros(length + 8, dtype=torch.float16, device=DEVICE) for length in lengths]
    copies = [buffer[4:-4] for buffer in buffers]
    mirror = Mirror(originals, copies)
    originals[0].neg_()
    mirror()
    assert all(map(torch.equal, originals, copies))
    assert not any(buffer[:4].any() or buffer[-4:].any() for buffer in buffers)
