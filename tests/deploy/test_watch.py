import numpy
import pytest
import torch

from onediff_comfy.deploy.guards.watch import Watch


@pytest.fixture
def state():
    return {"eps": 1, "nan": float("nan"), "one": torch.ones(1), "table": torch.zeros(3), "loaded": None}


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.update(eps=2),
        lambda state: state.update(eps=torch.ones(2)),
        lambda state: state.update(eps=numpy.ones(2)),
        lambda state: state.update(one=1.0),
        lambda state: state.update(table=torch.ones(3)),
        lambda state: state.update(added=None),
        lambda state: state.pop("eps"),
        lambda state: state.update(renamed=state.pop("loaded")),
    ],
)
def test_watch_detects_a_changed_attribute(state, edit):
    watch = Watch([{"other": 0}, state], [], {"loaded"})
    assert watch.holds()
    edit(state)
    assert not watch.holds()


@pytest.mark.parametrize("value", [0, torch.zeros(3), numpy.zeros(3), float("nan")])
def test_an_ignored_attribute_may_take_any_value(state, value):
    watch = Watch([state], [], {"loaded"})
    state["loaded"] = value
    assert watch.holds()


@pytest.mark.parametrize("items, edited", [([], [1]), ([1], []), ([1], [2]), ([torch.ones(1)], [1.0])])
def test_watch_detects_a_changed_container(items, edited):
    watch = Watch([], [items], ())
    assert watch.holds()
    items[:] = edited
    assert not watch.holds()
