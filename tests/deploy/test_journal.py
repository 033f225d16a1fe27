"""A restarted block gets its graph breaks' saved results, even after in-place writes to them."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from onediff_comfy.deploy.breaks import journal
from onediff_comfy.deploy.guards.trust import Trust
from onediff_comfy.engines.cuda.executable import CudaBoundGraph
from support import foreign_layers
from support.blocks import CLOSE, deployed, distance, draw, ready
from support.engines import CudaEngineOnCpu


class Block(nn.Module):
    def __init__(self, body, ending):
        super().__init__()
        self.body, self.ending, self.norm = body, ending, nn.LayerNorm(8)
        self.first, self.second, self.third = (foreign_layers.Linear(8, 8) for _ in range(3))
        if body in (reads_what_a_hook_has_edited, reads_a_result_before_and_after_a_hook_edits_it):
            self.second.register_forward_pre_hook(foreign_layers.halve_the_input)

    def forward(self, x):
        y = self.body(self, self.norm(x))
        return self.ending(x, y + self.third(y.sin()))


def writes_into_a_result(self, x):
    y = self.first(x).add_(x)
    return y + self.second(y)


def writes_into_a_part_of_a_result(self, x):
    y = self.first(x)
    y[:, 1:].mul_(2)
    return y + self.second(y)


def reads_what_a_hook_has_edited(self, x):
    y = self.first(x).cos()
    return self.second(y) + y


def reads_a_result_before_and_after_a_hook_edits_it(self, x):
    y = self.first(x)
    return y.cos() + self.second(y) + y


def returns(x, y):
    return x + y


def writes_into_its_argument(x, y):
    return x.add_(y)


def branches_on_its_size(x, y):
    return x + y if x.shape[1] < 7 else x - y


def reads_a_value(x, y):
    return x + y * float(x.max())


BODIES = [
    writes_into_a_result,
    writes_into_a_part_of_a_result,
    reads_what_a_hook_has_edited,
    reads_a_result_before_and_after_a_hook_edits_it,
]


def run_against_stock(block, engine):
    stock = copy.deepcopy(block)
    ours = deployed(block, engine, may_restart=True, calls_layers=True, trust=Trust(Path(__file__)))
    for tokens in (5, 5, 6, 4, 9, 9):
        x, foreign_layers.Linear.calls = draw(2, tokens, 8), 0
        with torch.inference_mode():
            found = ours(x.clone())
            assert foreign_layers.Linear.calls == 3
            assert distance(found, stock(x.clone())) < CLOSE
    return ours.report


@pytest.mark.parametrize("ending", [returns, writes_into_its_argument, branches_on_its_size, reads_a_value])
@pytest.mark.parametrize("body", BODIES)
def test_each_write_takes_effect_once(body, ending):
    report = run_against_stock(ready(Block(body, ending)), CudaEngineOnCpu())
    assert report.replays == (0 if ending is reads_a_value else 6), report.line()


@pytest.mark.parametrize("room", [0, 400, 800])
@pytest.mark.parametrize("body", BODIES)
def test_each_write_takes_effect_once_when_the_journal_runs_out_of_memory(body, room, monkeypatch):
    monkeypatch.setattr(journal, "_ALWAYS_KEPT", 0)
    engine, nbytes = CudaEngineOnCpu(), room * draw(1).itemsize / 4
    engine.spare_memory = lambda: nbytes
    assert "VRAM is too short" in run_against_stock(ready(Block(body, returns)), engine).line()


@pytest.mark.parametrize("ending", [returns, writes_into_its_argument, reads_a_value])
def test_hook_that_reuses_its_output_buffer_falls_back(ending):
    block, hook = (
        ready(Block(lambda self, x: self.first(x).cos() + self.second(x), ending)),
        foreign_layers.IntoOneBuffer(),
    )
    for layer in (block.first, block.second):
        layer.register_forward_hook(hook)
    assert "the same memory" in run_against_stock(block, CudaEngineOnCpu()).line()


def test_hook_that_returns_the_same_constant_still_replays():
    block, constant = ready(Block(lambda self, x: self.first(x).cos() + self.second(x), returns)), draw(1, 1, 8)
    for layer in (block.first, block.second):
        layer.register_forward_hook(partial(foreign_layers.replace_the_result, constant))
    assert run_against_stock(block, CudaEngineOnCpu()).replays == 6


def replaying_without_results(engine):
    """Returns a block that has replayed once, so that its next call frees its layers' results."""
    block = ready(Block(writes_into_a_result, returns))
    ours, x = deployed(block, engine, may_restart=True, calls_layers=True, trust=Trust(Path(__file__))), draw(2, 5, 8)
    with torch.inference_mode():
        ours(x)
    foreign_layers.Linear.calls = 0
    return block, ours, x


@pytest.mark.parametrize("error", [RuntimeError("a fault"), torch.cuda.OutOfMemoryError("out of memory")])
def test_replay_that_cannot_restart_finishes_eagerly(error, monkeypatch):
    block, ours, x = replaying_without_results(CudaEngineOnCpu())
    run = CudaBoundGraph._run

    def failing_late(*args):
        if foreign_layers.Linear.calls == 2:
            raise error
        return run(*args)

    monkeypatch.setattr(CudaBoundGraph, "_run", failing_late)
    with torch.inference_mode():
        found = ours(x)
        assert foreign_layers.Linear.calls == 3 and distance(found, block(x)) < CLOSE
    assert ours.report.replays == 1 and "the engine" in ours.report.line()


def test_layer_that_changes_its_output_shape_matches_stock():
    block, ours, x = replaying_without_results(CudaEngineOnCpu())
    block.third.keeps_one_token = True
    with torch.inference_mode():
        assert distance(ours(x), block(x)) < CLOSE
    assert ours.report.recordings == 2


def views_a_result_for_a_hook(self, x):
    return self.second(self.first(x).view(2, -1, 8))


def reads_the_viewed_result_again(self, x):
    y = self.first(x)
    return self.second(y.view(2, -1, 8)) + y


def reads_another_view_of_it(self, x):
    y = x.cos()
    other = y.transpose(0, 1)
    return self.first(x) + self.second(y.view(2, -1, 8)) + other.transpose(0, 1)


@pytest.mark.parametrize("body", [views_a_result_for_a_hook, reads_the_viewed_result_again, reads_another_view_of_it])
def test_view_passed_to_a_hook_replays_only_if_it_has_no_live_alias(body):
    block = ready(Block(body, returns))
    block.second.register_forward_pre_hook(foreign_layers.halve_the_input)
    report = run_against_stock(block, CudaEngineOnCpu())
    assert report.replays == (6 if body is views_a_result_for_a_hook else 0), report.line()


def test_hooks_edit_of_the_block_survives_an_attempt_that_ends_before_its_playback(monkeypatch):
    def abandon_one_attempt(self, *args, reader=journal.Journal.reader, **kwargs):
        reader(self)
        return reader(self, *args, **kwargs)

    monkeypatch.setattr(journal.Journal, "reader", abandon_one_attempt)
    block = ready(Block(writes_into_a_result, reads_a_value))
    block.third.register_forward_pre_hook(partial(foreign_layers.raise_epsilon, block.norm))
    run_against_stock(block, CudaEngineOnCpu())
    assert block.norm.eps == pytest.approx(3, abs=1e-3)
