"""A prompt that runs without the switch runs with it, with the same picture and the same calls of other nodes."""

import copy

import pytest

from onediff_comfy.host.switch.rewrite import has_speedups, is_added, with_added, without_added
from onediff_comfy.runner.errors import NodeError
from support.rig import CALLS, distance, tolerance, unet_dtype
from support.workflows import CUSTOM_NODES, checkpoint, control, lora, node, picture, stock_net

FIRST, SECOND = "tiny_sdxl.safetensors", "tiny_sdxl_b.safetensors"


def load(name=FIRST):
    import nodes

    return nodes.CheckpointLoaderSimple().load_checkpoint(name)


def pack_node(gives, optional=None, hidden=None, members=None, **required):
    """A node of another pack, with sockets of these types. It notes each of its calls."""

    def register(function):
        def run(self, **inputs):
            CALLS.append(function.__name__)
            return function(**inputs)

        def sockets(kinds):
            return {name: kind if isinstance(kind, tuple) else (kind,) for name, kind in kinds.items()}

        inputs = {"required": sockets(required), "optional": sockets(optional or {}), "hidden": hidden or {}}
        own = {"RETURN_TYPES": gives, "FUNCTION": "run", "CATEGORY": "tests", "run": run, **(members or {})}
        name = f"Test_switch_{function.__name__}"
        CUSTOM_NODES[name] = type(name, (), {"INPUT_TYPES": classmethod(lambda cls: inputs), **own})
        return getattr(node, name)

    return register


class EqualsEverything(str):
    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False

    __hash__ = None


@pack_node(("MODEL", "VAE", "CONTROL_NET"))
def nothing():
    return None, None, None


@pack_node(("MODEL",), model="MODEL", optional={"m": "MODEL", "v": "VAE", "c": "CONTROL_NET"})
def expects_nothing(model, m, v, c):
    assert (m, v, c) == (None, None, None)
    return (model,)


@pack_node(("MODEL",), count="INT", members={"OUTPUT_IS_LIST": (True,)})
def several(count):
    return ([load(name)[0] for name in (FIRST, SECOND)[:count]],)


@pack_node(("MODEL",), model="MODEL", more="MODEL", members={"INPUT_IS_LIST": True})
def last(model, more):
    return ((model + more)[-1],)


@pack_node(("MODEL",))
def blocked():
    from comfy_execution.graph_utils import ExecutionBlocker

    return (ExecutionBlocker(None),)


LAZY = ("MODEL", {"lazy": True})


@pack_node(("MODEL",), a=LAZY, b=LAZY, members={"check_lazy_status": lambda self, a, b: [] if a else ["a"]})
def lazy(a, b):
    return (a,)


@pack_node(("PIPE",), model="MODEL")
def to_pipe(model):
    return ({"model": model},)


@pack_node(("PIPE",), file="STRING")
def pipe_loader(file):
    import comfy.model_patcher

    model, clip, vae = load(file)
    pipe = {"settings": {"file": file}, "parts": (clip, [vae]), "model": model, "again": model}
    if not hasattr(comfy.model_patcher, "PromptModelTracker"):  # Stock 0.33 itself overflows its stack on a cycle.
        pipe["itself"] = pipe
    return (pipe,)


@pack_node((EqualsEverything("*"),), file="STRING")
def tuple_loader(file):
    return (load(file),)


@pack_node(("STRING",), text="STRING")
def file_name(text):
    return (text,)


def as_model(held):
    """The model leaves through no MODEL socket, as with a sampler that takes the pipe itself."""
    assert not isinstance(held, dict) or held.get("again", held["model"]) is held["model"]
    return (held["model"] if isinstance(held, dict) else held[0],)


opened = pack_node((EqualsEverything("*"),), held=EqualsEverything("*"))(as_model)


@pack_node(("MODEL",), pipe="PIPE")
def from_pipe(pipe):
    return (pipe["model"],)


@pack_node(("MODEL",), model=("MODEL", {"rawLink": True}))
def expanding(model):
    from comfy_execution.graph_utils import GraphBuilder

    graph = GraphBuilder()
    made = graph.node("LoraLoaderModelOnly", model=model, lora_name="a.safetensors", strength_model=1.0)
    return {"result": (made.out(0),), "expand": graph.finalize()}


@pack_node(("MODEL",), model="MODEL", hidden={"prompt": "PROMPT", "me": "UNIQUE_ID"})
def reads_the_prompt(model, prompt, me):
    CALLS.append((prompt[prompt[me]["inputs"]["model"][0]]["inputs"]["ckpt_name"], sorted(prompt)))
    prompt["KSampler"]["inputs"]["seed"] = 5
    return (model,)


@pack_node(
    ("MODEL",),
    model="MODEL",
    members={"VALIDATE_INPUTS": classmethod(lambda cls, input_types: input_types == {"model": "MODEL"})},
)
def checks_types(model):
    return (model,)


CASES = {
    "no model": expects_nothing(model=checkpoint(), m=nothing()[0], v=nothing()[1], c=nothing()[2]),
    "a list": last(model=checkpoint(), more=several(count=2)),
    "an empty list": last(model=checkpoint(), more=several(count=0)),
    "a lazy input": lazy(a=checkpoint(), b=blocked()),
    "into a pipe and out": from_pipe(pipe=to_pipe(model=lora("a")(checkpoint()))),
    "a loader's pipe": opened(held=pipe_loader(file=FIRST)),
    "a loader's pipe, then a socket": from_pipe(pipe=pipe_loader(file=FIRST)),
    "a loader that is handed its file": opened(held=pipe_loader(file=file_name(text=FIRST))),
    "a loader's tuple": opened(held=tuple_loader(file=FIRST)),
    "an expansion": expanding(model=checkpoint()),
    "a reader of the prompt": reads_the_prompt(model=checkpoint()),
    "a check of types": checks_types(model=checkpoint()),
    "a merge": node.ModelMergeSimple(model1=checkpoint(), model2=checkpoint("sdxl_b"), ratio=0.5),
}


def switched(rig, prompt):
    before, fast = copy.deepcopy(prompt), with_added(prompt)
    assert prompt == before == without_added(fast) and with_added(fast) == fast
    for added in filter(is_added, fast.values()):
        added["inputs"]["engine"] = rig.engine
    return fast


@pytest.mark.parametrize("case", CASES)
def test_the_switch_changes_nothing_but_the_speed(rig, case):
    for name in (FIRST, SECOND):
        rig.comfyui.stand_in(name)
    prompt, output = rig._prompt(picture(model=CASES[case], size=(32, 32), steps=1), None)
    runs = []
    for variant in (prompt, switched(rig, prompt)):
        rig.comfyui.free_memory()
        runs.append(rig._run(variant, output))
    stock, ours = runs
    assert distance(ours.value, stock.value) <= tolerance(unet_dtype())
    assert sorted(map(str, ours.calls)) == sorted(map(str, stock.calls))
    assert not stock.reports and ours.unet.replays and not ours.unet.fallbacks


def renumbered(prompt):
    return {
        f"new {key}": {
            **each,
            "inputs": {
                name: [f"new {value[0]}", value[1]] if isinstance(value, list) else value
                for name, value in each["inputs"].items()
            },
        }
        for key, each in prompt.items()
    }


def test_the_added_nodes_keep_their_ids_when_a_program_renumbers_its_prompt(rig):
    prompt, _ = rig._prompt(picture(lora("a"), controls=[control(stock_net())]), None)
    first, second = (
        {key: each["_meta"]["title"] for key, each in with_added(variant).items() if is_added(each)}
        for variant in (prompt, renumbered(prompt))
    )
    assert first == second and sorted(first.values()) == ["tiny_controlnet.safetensors", FIRST]


def test_a_wrong_link_is_still_refused_by_name(rig):
    prompt, output = rig._prompt(picture(model=checkpoint()[2]), None)
    with pytest.raises(NodeError, match=r"KSampler.*mismatch"):
        rig._run(with_added(prompt), output)


def test_only_a_node_that_speeds_up_turns_the_switch_off_even_bypassed_in_a_subgraph(comfyui):
    def has(kind):
        workflow = {"nodes": [{"type": "uuid"}], "definitions": {"subgraphs": [{"nodes": [{"type": kind}]}]}}
        return has_speedups({}, workflow, comfyui.our_nodes)

    assert has("VaeSpeedup") and has("OneDiffCheckpointLoaderSimple")
    assert not any(map(has, ("ShowImageDiff", "CompareModel", "OneDiffSwitch", "CheckpointLoaderSimple")))
