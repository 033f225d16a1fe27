import gc

import pytest
import torch

from onediff_comfy.deploy.turns import turn


@pytest.fixture
def collections():
    """The generation of each collection, in a process that has frozen nothing."""
    generations = []
    gc.unfreeze()
    gc.callbacks.append(lambda phase, info: phase == "start" and generations.append(info["generation"]))
    yield generations
    gc.callbacks.pop()
    gc.freeze()


def build():
    with turn(torch.device("cpu")):
        return [[] for _ in range(100_000)]


def test_the_objects_of_a_build_are_old_at_once_and_can_still_be_collected(collections):
    built = build()
    assert gc.isenabled() and not gc.get_freeze_count() and set(collections) == {0}
    assert id(built[0]) in map(id, gc.get_objects(2))


def test_what_another_pack_has_frozen_stays_so(collections):
    gc.freeze()
    frozen = gc.get_freeze_count()
    build()
    assert gc.isenabled() and gc.get_freeze_count() > frozen / 2
