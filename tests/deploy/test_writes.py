"""A write into an argument, a view or a slice is recorded as a value."""

import random

import pytest
import torch
from torch import nn

from onediff_comfy.engines.cuda.passes.writes import chain_writes
from onediff_comfy.graph.edit import calls
from onediff_comfy.graph.trace import trace
from support.blocks import CLOSE, deployed, distance, draw
from support.engines import CudaEngineOnCpu


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def block_of(function):
    return deployed(Function(function), CudaEngineOnCpu(), may_restart=True)


def assert_matches_eager(function, lengths=(6, 6, 9, 12)):
    block = block_of(function)
    for length in lengths:
        ours = [draw(2, length, 8) for _ in range(2)]
        stock = [x.clone() for x in ours]
        found, wanted = block(*ours), function(*stock)
        assert all(distance(a, b) < CLOSE for a, b in zip([found, *ours], [wanted, *stock], strict=True))
        assert (found is ours[0]) == (wanted is stock[0])
    assert block.report.replays == len(lengths), block.report.line()
    return block


def through_a_view(x, y):
    h = x * 2
    h[:, :2].mul_(y[:, 1:3])
    return h


def assigned(x, y):
    h = x + y
    h[:, x.shape[1] // 2 :] = 0
    h[0, :, 1] = y[1, :, 2]
    return h


def in_slices(x, y):
    h = x + y
    for start in range(0, 6, 2):
        h[:, start : start + 2] *= y[:, start : start + 1]
    return h


def read_through_an_older_view(x, y):
    h = x + y
    first, second = h.chunk(2, -1)
    turned = h.transpose(1, 2)
    second.copy_(first * 3)
    turned[:, 0].zero_()
    return first + second


def through_a_reshape(x, y):
    h = x * y
    h.view(2, -1, 2, 4)[:, :, 1].add_(1)
    return h


def into_an_argument(x, y):
    x += y * 2
    y[:, 1:3] -= x[:, :2]
    return x


@pytest.mark.parametrize(
    "function", [through_a_view, assigned, in_slices, read_through_an_older_view, through_a_reshape, into_an_argument]
)
def test_in_place_write_replays_at_any_size(function):
    assert assert_matches_eager(function).report.recordings == 1


VIEWS = [
    lambda t: t[..., 1:],
    lambda t: t[:1],
    lambda t: t.transpose(0, -1),
    lambda t: t.chunk(2, -1)[-1],
    lambda t: t.unsqueeze(0),
    lambda t: t.narrow(-1, 0, 1),
]
WRITES = [
    lambda t, value: t.mul_(value),
    lambda t, value: t.add_(value),
    lambda t, value: t.copy_(value),
    lambda t, value: t.__setitem__((..., slice(0, 1)), value),
    lambda t, value: t.__setitem__((..., 0), t[..., -1] * 2),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_views_and_writes(seed):
    def function(x, y):
        choose, tensors, total = random.Random(seed).choice, [x, x * y], y.sum()
        for _ in range(8):
            if (view := choose(VIEWS)(choose(tensors))).numel():
                tensors.append(view)
            choose(WRITES)(choose(tensors), choose(tensors).mean() + 1)
            total = total + choose(tensors).mean()
        return total + tensors[1] + x

    assert_matches_eager(function, (6, 6, 6))


@pytest.mark.parametrize("seed", range(60))
def test_random_updates_of_slices(seed):
    def function(x, y):
        choose, tensors, waiting = random.Random(seed).choice, [x + 1, y * 2, x], []
        for _ in range(8):
            target, part, other = choose(tensors), slice(start := choose([0, 1, 3]), start + 2), choose(tensors)
            operand = other[:, 2:4] * 1.5 if other is target else other[:, 2:4]
            waiting.append((target, part, choose([torch.add, torch.mul, torch.sub])(target[:, part], operand)))
            while waiting and choose([True, True, False]):
                target, part, values = waiting.pop(choose([0, -1]))
                target[:, part] = values
        return torch.stack(tensors)

    assert_matches_eager(function, (6, 6, 6))


def test_a_chain_of_slice_writes_into_a_new_tensor_copies_nothing():
    graph = trace(in_slices, draw(2, 6, 8), draw(2, 6, 8))[0]
    chain_writes(graph)
    assert len(calls(graph, "with_part", "put_part", "update_part")) == len(calls(graph, "update_part")) == 3


def test_write_to_an_aliased_argument_falls_back_and_happens_once():
    function, arguments, reason = into_an_argument, lambda x: (x, x[:]), "shares memory"
    block, x = block_of(function), draw(2, 6, 8)
    stock = x.clone()
    assert torch.equal(block(*arguments(x)), function(*arguments(stock))) and torch.equal(x, stock)
    assert reason in block.report.line()


def test_a_mutated_argument_is_returned_as_itself_inside_a_nested_result():
    block = block_of(lambda x, y: {"hidden": [x.add_(y)]})
    for _ in range(2):
        x = draw(2, 6, 8)
        assert block(x, draw(2, 6, 8))["hidden"][0] is x
    assert block.report.replays == 2
