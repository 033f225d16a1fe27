"""Workflows as expressions: `node.VAEDecode(samples=picture(FAST, lora("a")), vae=checkpoint()[2])`."""

import inspect
from dataclasses import dataclass, field, replace

OURS = {
    "ModelSpeedup": "model",
    "ControlnetSpeedup": "control_net",
    "VaeSpeedup": "vae",
    "UpscaleModelSpeedup": "upscale_model",
}
"""Maps each of our nodes to the input that is passed straight through in a stock run."""

CUSTOM_NODES = {}


@dataclass(frozen=True)
class Link:
    """One output of a node. Widgets that are left out get their defaults."""

    class_type: str
    inputs: dict = field(default_factory=dict)
    slot: int = 0

    def __getitem__(self, slot):
        return replace(self, slot=slot)


class _Nodes:
    def __getattr__(self, class_type):
        return lambda **inputs: Link(class_type, inputs)


node = _Nodes()


class _AnyType(str):
    def __ne__(self, other):
        return False


def custom_node(function, *, is_output=False):
    """Makes a function into a node of another pack. Calling the result wires that node up."""
    name, signature = f"Test_{function.__module__.rpartition('.')[2]}_{function.__name__}", inspect.signature(function)
    members = {
        "INPUT_TYPES": classmethod(lambda cls: {"optional": dict.fromkeys(signature.parameters, (_AnyType("*"),))}),
        "RETURN_TYPES": (_AnyType("*"),),
        "OUTPUT_NODE": is_output,
        "CATEGORY": "tests",
        "FUNCTION": "run",
        "run": lambda self, **inputs: (function(**inputs),),
    }
    CUSTOM_NODES[name] = type(name, (), members)
    return lambda *args, **kwargs: Link(name, dict(signature.bind(*args, **kwargs).arguments))


def _result(value):
    return value["samples"] if isinstance(value, dict) else value


result = custom_node(_result, is_output=True)


def in_fp32(workflow):
    """Returns the workflow with every UNet computing in fp32."""
    if not isinstance(workflow, Link):
        return workflow
    if workflow.class_type in ("CheckpointLoaderSimple", "UNETLoader") and workflow.slot == 0:
        return node.ModelComputeDtype(model=workflow, dtype="fp32")
    return replace(workflow, inputs={name: in_fp32(item) for name, item in workflow.inputs.items()})


def to_prompt(output, schemas, engine, tag=""):
    """Returns the API-format prompt. Without an `engine` our nodes are left out; otherwise their ids end in `tag`."""
    prompt, ids = {}, {}

    def wire(link):
        if not isinstance(link, Link):
            return link
        if link.class_type in OURS and engine is None:
            return wire(link.inputs[OURS[link.class_type]])
        inputs = {**_defaults(schemas[link.class_type]), **{name: wire(item) for name, item in link.inputs.items()}}
        if link.class_type in OURS:
            inputs.setdefault("engine", engine)
        key = repr((link.class_type, inputs))
        if key not in ids:
            earlier = sum(other["class_type"] == link.class_type for other in prompt.values())
            ids[key] = f"{link.class_type}{earlier + 1 if earlier else ''}{tag if link.class_type in OURS else ''}"
            prompt[ids[key]] = {"class_type": link.class_type, "inputs": inputs}
        return [ids[key], link.slot]

    return prompt, wire(result(output))[0]


def _defaults(schema):
    defaults = {}
    for name, (kind, *rest) in schema["input"].get("required", {}).items():
        options = rest[0] if rest else {}
        if "default" in options:
            defaults[name] = options["default"]
        elif choices := kind if isinstance(kind, list) else options.get("options"):
            defaults[name] = choices[0]
    return defaults


def patch(class_type, /, **inputs):
    """Returns a step for a model's chain that applies the node `class_type`."""
    return lambda model: Link(class_type, {"model": model, **inputs})


FAST = patch("ModelSpeedup")


def lora(name, strength=1.0):
    return patch("LoraLoaderModelOnly", lora_name=f"{name}.safetensors", strength_model=strength)


def sag(scale=1.0):
    return patch("SelfAttentionGuidance", scale=scale)


def checkpoint(family="sdxl"):
    return node.CheckpointLoaderSimple(ckpt_name=f"tiny_{family}.safetensors")


def text(words, family="sdxl"):
    return node.CLIPTextEncode(text=words, clip=checkpoint(family)[1])


def image(size=(128, 128), *, inverted=False):
    loaded = node.LoadImage(image="edges.png")
    return node.ImageScale(image=node.ImageInvert(image=loaded) if inverted else loaded, width=size[0], height=size[1])


def stock_net(name="tiny_controlnet"):
    return node.ControlNetLoader(control_net_name=f"{name}.safetensors")


def fast_net(name="tiny_controlnet"):
    return node.ControlnetSpeedup(control_net=stock_net(name))


def control(net=None, hint=None, **widgets):
    """Returns a step that applies a ControlNet to the positive and negative conditioning."""

    def apply(positive, negative):
        applied = node.ControlNetApplyAdvanced(
            positive=positive, negative=negative, control_net=net or fast_net(), image=hint or image(), **widgets
        )
        return applied[0], applied[1]

    return apply


def model_of(*chain, family="sdxl", model=None):
    model = model or checkpoint(family)
    for step in chain:
        model = step(model)
    return model


def picture(
    *chain,
    family="sdxl",
    model=None,
    positive="a house",
    negative="fog",
    controls=(),
    size=(128, 128),
    batch=1,
    latent=None,
    **sampler,
):
    """Samples a latent in three steps, at 40, 60 and 80 percent of the schedule, where each has a similar effect."""
    positive, negative = (text(cond, family) if isinstance(cond, str) else cond for cond in (positive, negative))
    for apply in controls:
        positive, negative = apply(positive, negative)
    return node.KSampler(
        model=model_of(*chain, family=family, model=model),
        positive=positive,
        negative=negative,
        latent_image=latent or node.EmptyLatentImage(width=size[0], height=size[1], batch_size=batch),
        **{"seed": 1, "steps": 3, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.6} | sampler,
    )


def decoded(samples, family="sdxl"):
    return node.VAEDecode(samples=samples, vae=node.VaeSpeedup(vae=checkpoint(family)[2]))
