"""A block keeps the results of its graph breaks, so that none runs twice. That must not exhaust a small GPU."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from onediff_comfy.deploy.breaks import journal
from onediff_comfy.host import pace
from onediff_comfy.host.vram import budget
from support.rig import CALLS
from support.transformers import IN_FP32, drawn_by, load_with_layers
from support.workflows import FAST, custom_node

SEEN = SimpleNamespace(inputs=[], results=[], most={})


def note(kind, tensor):
    storages = {id(each): each for ref in getattr(SEEN, kind) if (each := ref()) is not None}
    storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
    setattr(SEEN, kind, [weakref.ref(each) for each in storages.values()])
    SEEN.most[kind] = max(SEEN.most.get(kind, 0), sum(each.nbytes() for each in storages.values()))


@custom_node
def with_watched_layers(file):
    """Loads a model with another pack's linear layers, which log the live bytes of their inputs and outputs."""
    import comfy.ops

    class Linear(comfy.ops.manual_cast.Linear):
        def forward(self, x):
            CALLS.append(x.shape)
            note("inputs", x)
            note("results", result := 0.9 * super().forward(x))
            return result

    return load_with_layers(file, {"Linear": Linear})


@pytest.fixture(params=["flux", "qwen_image"])
def workflow(request, rig, monkeypatch):
    monkeypatch.setattr(pace, "effective_sms", lambda device: 0)
    model = with_watched_layers(rig.comfyui.stand_in(f"tiny_{request.param}.safetensors").name)
    return drawn_by(request.param, IN_FP32, FAST, model=model, size=(256, 256))


def most_bytes(run, *args, **kwargs):
    vars(SEEN).update(inputs=[], results=[], most={})
    run(*args, **kwargs)
    return SEEN.most


@contextmanager
def room_for(nbytes):
    def allow(engine, *args, allow=budget.allow):
        allowance = allow(engine, *args)
        engine.limit_memory(nbytes, 0)
        return allowance

    with mock.patch.object(journal, "_ALWAYS_KEPT", 0), mock.patch.object(budget, "allow", allow):
        yield


def test_a_replay_frees_what_it_has_passed_to_a_layer(rig, workflow):
    """One subgraph may produce the inputs of two layers at once, such as the image's and the prompt's."""
    rig.follows(workflow)
    assert most_bytes(rig.ours, workflow)["inputs"] <= 1.1 * most_bytes(rig.stock, workflow, fresh=True)["inputs"]


@pytest.mark.parametrize("share", [0, 0.5])
def test_without_room_for_the_results_a_new_block_runs_as_stock_until_there_is_some(rig, workflow, share):
    stock = most_bytes(rig.stock, workflow, fresh=True)["results"]
    with room_for(share * stock):
        (short,) = rig.follows(workflow, in_graphs=False)
        assert "VRAM is too short to keep" in short.unet.line() and short.unet.work_in_graphs < 1
        assert most_bytes(rig.ours, workflow)["results"] <= (1 + share) * stock
    assert most_bytes(rig.follows, workflow)["results"] > stock


def test_a_block_that_has_replayed_at_this_size_keeps_no_results_and_needs_no_room(rig, workflow):
    stock = most_bytes(rig.stock, workflow, fresh=True)["results"]
    rig.follows(workflow)
    with room_for(0):
        assert most_bytes(rig.follows, workflow)["results"] <= stock
