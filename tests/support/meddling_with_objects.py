"""What other packs do with the objects that loaders return: save and wrap their methods, mark them, edit them."""

import copy
from types import MethodType
from unittest import mock

from onediff_comfy.host.switch.rewrite import is_marker, with_marker

from .rig import CALLS
from .workflows import CUSTOM_NODES, custom_node, node

FIRST, SECOND = "tiny_sdxl.safetensors", "tiny_sdxl_b.safetensors"


def switched(rig, prompt, left=None):
    marked = with_marker(prompt, left)
    for added in filter(is_marker, marked.values()):
        added["inputs"]["engine"] = rig.engine
    return marked


def load(name=FIRST):
    import nodes

    return nodes.CheckpointLoaderSimple().load_checkpoint(name)


def pack_node(gives, optional=None, hidden=None, members=None, **required):
    """Decorates a function as another pack's node with these socket types. The node logs each of its calls."""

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


def _scaled(method, amount):
    return lambda *args, **kwargs: amount * method(*args, **kwargs)


def _assigns_it_back(network, amount, decode):
    saved = network.decode
    network.decode = _scaled(saved, amount)
    picture = decode()
    network.decode = saved
    return picture


def _writes_it_back_into_the_dict(network, amount, decode):
    saved = network.decode
    vars(network)["decode"] = _scaled(saved, amount)
    picture = decode()
    vars(network)["decode"] = saved
    return picture


def _binds_the_class_function(network, amount, decode):
    function = type(network).decode
    network.decode = MethodType(_scaled(function, amount), network)
    picture = decode()
    network.decode = MethodType(function, network)
    return picture


def _mocks_it(network, amount, decode):
    with mock.patch.object(network, "decode", _scaled(network.decode, amount)):
        return decode()


def _leaves_its_wrapper(network, amount, decode):
    network.decode = _scaled(network.decode, amount)
    return decode()


def _leaves_a_bound_wrapper(network, amount, decode):
    network.decode = MethodType(_scaled(type(network).decode, amount), network)
    return decode()


def _keeps_it_under_another_name(network, amount, decode):
    if not hasattr(network, "first_decode"):
        network.first_decode = network.decode
    network.decode = _scaled(network.first_decode, amount)
    picture = decode()
    network.decode = network.first_decode
    return picture


WRAPS = {
    wrap.__name__[1:]: wrap
    for wrap in (
        _assigns_it_back,
        _writes_it_back_into_the_dict,
        _binds_the_class_function,
        _mocks_it,
        _leaves_its_wrapper,
        _leaves_a_bound_wrapper,
        _keeps_it_under_another_name,
    )
}
"""Ways to decode with a VAE's `decode` wrapped."""
LEFT_WRAPPED = {"leaves_its_wrapper", "leaves_a_bound_wrapper"}


@custom_node
def decoded_wrapped(vae, samples, kind, amount):
    return WRAPS[kind](vae.first_stage_model, amount, lambda: vae.decode(samples["samples"]))


@pack_node(("PIPE", "MODEL", "VAE", "CONTROL_NET"), file="STRING")
def marking_loader(file):
    """A loader that sets custom attributes on its models, and returns them both directly and in a pipe object."""
    import nodes

    model, _, vae = load(file)
    (control_net,) = nodes.ControlNetLoader().load_controlnet("tiny_controlnet.safetensors")
    parts = {"model": model, "vae": vae, "control_net": control_net}
    for part in parts.values():
        part.gain = 1.5
    before = {name: (type(part), dict(vars(part))) for name, part in parts.items()}
    return type("Pipe", (), {**parts, "before": before})(), *parts.values()


def _with_gain(model, gain):
    model.set_model_sampler_post_cfg_function(lambda args: args["denoised"] + 8 * (gain - 1))
    return model


def _reads_an_attribute(model, pipe, **_):
    return _with_gain(model.clone(), getattr(pipe.model, "gain", 1) * getattr(model, "gain", 1))


def _edits_in_place(model, pipe, **_):
    _with_gain(model, 0.8)
    return pipe.model


def _looks_at_every_object(model, pipe, vae, control_net, **_):
    for name, part in {"vae": vae, "control_net": control_net}.items():
        kind, state = pipe.before[name]
        changed = [key for key in ("first_stage_model", "control_model") if vars(part).get(key) is not state.get(key)]
        CALLS.append((name, part is getattr(pipe, name), type(part) is kind, changed, sorted(vars(part))))
    CALLS.append((model is pipe.model, model.parent is None, sorted(vars(model)), model.wrappers, model.callbacks))
    return _with_gain(model.clone(), 1.2)


def _follows_its_links(model, graph, prompt, me, **_):
    for inputs, nodes in ((graph.get_node(me)["inputs"], graph.all_node_ids()), (prompt[me]["inputs"], prompt)):
        CALLS.append((copy.deepcopy(inputs), sorted(nodes)))
    source = graph.get_node(graph.get_node(me)["inputs"]["vae"][0])
    return _with_gain(model.clone(), len(source["inputs"]["file"]) / 16)


LOOKS = {
    look.__name__[1:]: look
    for look in (_reads_an_attribute, _edits_in_place, _looks_at_every_object, _follows_its_links)
}
"""Ways in which a node depends on the identity of the loader's objects and links. Each changes the picture."""


@pack_node(
    ("MODEL",),
    hidden={"graph": "DYNPROMPT", "prompt": "PROMPT", "me": "UNIQUE_ID"},
    kind="STRING",
    pipe="PIPE",
    model="MODEL",
    vae="VAE",
    control_net="CONTROL_NET",
)
def _looking(kind, **inputs):
    return (LOOKS[kind](**inputs),)


MARKED = marking_loader(file=FIRST)


def looking(kind):
    """Returns a step for the chain of `MARKED`'s model."""
    return lambda model: _looking(kind=kind, pipe=MARKED[0], model=model, vae=MARKED[2], control_net=MARKED[3])
