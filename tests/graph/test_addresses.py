import pytest
import torch

from onediff_comfy.graph.addresses import Mirror, Samples
from support.blocks import DEVICE

SHAPES = [(48, 20), (7, 300), (16, 33, 3, 3), (24,), ()]


def draw(shape, dtype):
    return (1 + torch.rand(shape)).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_samples_show_a_write_into_any_one_row_or_column(shape, dtype):
    weight = draw(shape[::-1], dtype).permute(*reversed(range(len(shape))))
    others = [draw(other, torch.bfloat16) for other in SHAPES]
    samples = Samples.joined([Samples(others), Samples(), Samples([weight, weight[:0]])])
    for axis in range(min(2, len(shape))):
        for line in weight.unbind(axis):
            saved = line.clone()
            line.copy_(2 * line.float())
            assert not samples.compare()()
            line.copy_(saved)
    assert samples.compare()()


def test_samples_of_freed_memory_do_not_hold():
    weight = draw((8, 8), torch.float32)
    samples = Samples([weight])
    weight.data = weight.clone()
    assert not samples.compare()()


@pytest.mark.parametrize("lengths", [(8, 64), (3, 1, 10)], ids=["whole words", "odd bytes"])
def test_a_mirror_copies_exactly_its_tensors(lengths):
    originals = [draw(length, torch.float16) for length in lengths]
    buffers = [torch.zeros(length + 8, dtype=torch.float16, device=DEVICE) for length in lengths]
    copies = [buffer[4:-4] for buffer in buffers]
    mirror = Mirror(originals, copies)
    originals[0].neg_()
    mirror()
    assert all(map(torch.equal, originals, copies))
    assert not any(buffer[:4].any() or buffer[-4:].any() for buffer in buffers)
