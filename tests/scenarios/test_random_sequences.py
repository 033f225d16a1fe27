"""Seeded random walks through what a user can change between two queues."""

import random

import pytest

from support.third_party import foreign
from support.workflows import FAST, checkpoint, control, fast_net, image, lora, node, patch, picture, sag, text

CHOICES = {
    "checkpoint": ["sdxl", "sdxl_b"],
    "lora": [None, lora("a"), lora("b"), lora("conv"), lora("conv", -0.5)],
    "guidance": [None, sag(2.0), patch("PerturbedAttentionGuidance")],
    "between blocks": [None, patch("FreeU_V2", b1=2.0, b2=2.0), foreign("views_between_blocks", 2.0)],
    "in blocks": [None, foreign("draws_noise"), foreign("draws_noise", 2.0), foreign("uses_numpy")],
    "controls": [
        [],
        [control()],
        [control(end_percent=0.5, strength=0.5)],
        [control(strength=0.5), control(fast_net("tiny_controlnet_b"), image(inverted=True))],
    ],
    "hook": [None, "b", "conv"],
    "shape": [{}, {"cfg": 1.0}, {"batch": 2}],
    "seed": [1, 2, 3],
}
_CHAIN = ("lora", "guidance", "between blocks", "in blocks")


def workflow(state, draw):
    chosen = {name: CHOICES[name][index] for name, index in state.items()}
    chain = [chosen[name] for name in _CHAIN if chosen[name]]
    chain.insert(draw.randint(0, len(chain)), FAST)
    positive = text("a house")
    if chosen["hook"]:
        hooks = node.CreateHookLoraModelOnly(lora_name=f"{chosen['hook']}.safetensors")
        positive = node.ConditioningSetProperties(cond_NEW=positive, hooks=hooks)
    rest = {"controls": chosen["controls"], "seed": chosen["seed"], "steps": 2, **chosen["shape"]}
    return picture(*chain, model=checkpoint(chosen["checkpoint"]), positive=positive, **rest)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_sequence_of_changes(rig, seed):
    import comfy.model_management

    draw = random.Random(seed)
    state = dict.fromkeys(CHOICES, 0)
    sequence = [workflow(state, draw)]
    for _ in range(8):
        for name in draw.sample(sorted(CHOICES), 2):
            state[name] = (state[name] + draw.randrange(1, len(CHOICES[name]))) % len(CHOICES[name])
        if draw.random() < 0.25:
            sequence.append(comfy.model_management.unload_all_models)
        sequence.append(workflow(state, draw))
    assert len(rig.follows(*sequence, thresholds=True)) == 9
