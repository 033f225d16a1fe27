import itertools
import random

import pytest
import torch

from onediff_comfy.engines.cuda.kernels import checksum
from onediff_comfy.graph.checksums import Checksums, hash_kernels
from support.blocks import DEVICE
from support.launches import make_kernels_runnable


@pytest.fixture(autouse=True, params=["on the CPU", "by the kernel"])
def hashed(request, monkeypatch):
    device = torch.empty(0, device=DEVICE).device
    monkeypatch.delitem(hash_kernels, device, raising=False)
    if request.param == "by the kernel":
        make_kernels_runnable(monkeypatch)
        monkeypatch.setattr(checksum, "_PROGRAMS_PER_SPAN", 2)  # The interpreter runs them one by one.
        monkeypatch.setitem(hash_kernels, device, checksum.checksum)


@pytest.mark.parametrize(("start", "nbytes"), [(0, 40960), (0, 1), (0, 1002), (3, 2048), (16, 16)])
def test_checksum_detects_a_flipped_bit_and_ignores_adjacent_memory(start, nbytes):
    memory, draw = torch.randint(256, (start + nbytes + 1,), dtype=torch.uint8).to(DEVICE), random.Random(nbytes)
    inside, others = memory[start:-1], [torch.ones(3, 5, device=DEVICE).T, memory[:0]]
    checksums = Checksums.joined([Checksums(others), Checksums(), Checksums([inside])])
    for position in {0, nbytes - 1, *(draw.randrange(nbytes) for _ in range(6))}:
        inside[position] ^= (bit := 1 << draw.randrange(8))
        assert not checksums.compare()()
        inside[position] ^= bit
    memory[:start] += 1
    memory[-1] += 1
    assert checksums.compare()()


def test_checksum_detects_permutations_and_negation():
    weight = torch.randn(16, 2048, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    checksums, original = Checksums([weight]), weight.clone()
    swapped_rows = [original[[b if i == a else a if i == b else i for i in range(16)]] for a, b in [(0, 1), (0, 2)]]
    for values in itertools.chain(swapped_rows, [-original, original.flip(1), original.roll(4, 1)]):
        weight.copy_(values)
        assert not checksums.compare()()
    weight.copy_(original)
    assert checksums.compare()()


def test_freed_memory_counts_as_changed():
    weight = torch.ones(8, 8, device=DEVICE)
    checksums = Checksums([weight])
    weight.data = weight.clone()
    assert not checksums.compare()()
