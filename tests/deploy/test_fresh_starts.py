"""An aborted recording is rolled back, so the block's side effects happen exactly once."""

import copy

import pytest
import torch
from torch import nn

from support.blocks import CLOSE, deployed, distance, draw
from support.engines import CudaEngineOnCpu


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.seen, self.state, self.length = body, [], {}, 6

    def forward(self, *args):
        return self.body(self, *args)


def keeps_a_frame(self, x, notes):
    earlier, self.state["frame"] = self.state.get("frame", 0), x[:, -1:] * 2
    return x + earlier


def counts_and_then_writes(self, x, notes):
    self.seen.append(1)
    x += len(self.seen)
    return x * 2


def draws_and_then_hashes_a_size(self, x, notes):
    return x + torch.randn_like(x) + {x.shape[1]: 1}[x.shape[1]]


def edits_its_argument(self, x, notes):
    notes.append(len(notes))
    return x.add_(len(notes)) * 2


def keeps_an_equal_size(self, x, notes):
    self.length = x.shape[1]
    return x * 2


@pytest.mark.parametrize(
    "body",
    [keeps_a_frame, counts_and_then_writes, draws_and_then_hashes_a_size, edits_its_argument, keeps_an_equal_size],
)
def test_side_effects_happen_once_across_restarts(body):
    ours = deployed(Block(body), CudaEngineOnCpu(), may_restart=True)
    stock, notes = copy.deepcopy(ours.module), ([], [])
    for call in range(3):
        results = []
        for block, own in zip((ours, stock), notes, strict=True):
            torch.manual_seed(call)
            results.append(block(torch.full((2, 6, 8), call + 1.0), own))
        assert distance(*results) < CLOSE and notes[0] == notes[1]
    assert ours.module.seen == stock.seen and type(ours.module.length) is int


class Frames:
    __slots__ = ("count", "values")

    def __init__(self, values, count):
        self.values, self.count = values, count


def test_integer_and_slotted_object_arguments_are_symbolic():
    def body(self, pair, frames, cut):
        pair[0][:, :cut] *= frames.values.repeat_interleave(frames.count, 1)[:, :cut]
        return pair[0] + pair[1]

    ours = deployed(Block(body), CudaEngineOnCpu(), may_restart=True)
    for count, cut in ((3, 4), (5, 7), (4, 3)):
        x, y, frames = draw(2, 2 * count, 8), draw(2, 2 * count, 8), Frames(draw(2, 2, 8), count)
        stock = x.clone()
        assert distance(ours((x, y), frames, cut), body(None, (stock, y), frames, cut)) < CLOSE
        assert distance(x, stock) < CLOSE
    assert (ours.report.recordings, ours.report.replays) == (1, 3)
