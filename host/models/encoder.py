"""Runs the denoiser so that a pass which is patched only after the encoder takes the encoder's last results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy import full_graph
from ...deploy.context import Context
from ...deploy.proxy import Deployment, proxy_of, shallow
from ..patches.model_call import DenoiserCall
from ..patches.slots import is_after_the_encoder
from .family import Family
from .repeats import repeats

_NOT_INPUTS = ("control", "transformer_options")


def is_plain(family: Family, call: DenoiserCall) -> bool:
    """Whether the encoder meets no patch and no residual, and no further argument, such as a video's, ties its rows."""
    residuals = (call.kwargs.get("control") or {}).get("input", ())
    untouched = all(map(is_after_the_encoder, call.sites)) and all(residual is None for residual in residuals)
    has_stages = isinstance(call.module._modules.get(family.encoder), nn.ModuleList)
    return untouched and has_stages and call.kwargs.keys() <= set(family.arguments)


def run(family: Family, deployment: Deployment, root: nn.Module, forward: Any, arguments: dict[str, Any]) -> Tensor:
    context, inputs = deployment.context, {name: value for name, value in arguments.items() if name not in _NOT_INPUTS}
    forward = partial(_forward, forward, family.encoder, context)
    if taken := repeats.take(deployment, inputs):
        encoded, origin = taken
        call = DenoiserCall(root, forward, arguments | {"encoded": encoded}, context.engine)
        if call.meets(origin.assumptions):
            outcome = full_graph.launch(deployment, call, origin.holds)
            if outcome or (origin.holds() and (outcome := full_graph.run(deployment, call))):
                context.report.reused += 1
                return outcome[0]
    call = DenoiserCall(root, forward, arguments | {"encoded": None}, context.engine)
    result, encoded = full_graph.run(deployment, call)
    if call.origin:
        repeats.keep(deployment, inputs, encoded, call.origin)
    return result


def _forward(
    forward: Any, name: str, context: Context, proxy: nn.Module, /, encoded: list[Tensor] | None, **arguments: Any
) -> tuple[Tensor, list[Tensor]]:
    """Results are copied both ways, because the UNet adds to its skip tensors in place."""
    made: list[Tensor] = []

    def keeping(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        result = layer(*args, **kwargs)
        made.append(result.clone())
        return result

    def replaced(stage: Any, position: int) -> nn.Module:
        layers, forwards = dict(stage._modules), dict[str, Callable[..., Tensor]]()
        last = list(layers)[-1]
        if encoded is None:
            forwards[last] = partial(keeping, layers[last])
        else:
            forwards = dict.fromkeys(layers, lambda h, *_, **__: h) | {last: lambda *_, **__: encoded[position].clone()}
        return shallow(stage, _modules=layers | {key: proxy_of(layers[key], new) for key, new in forwards.items()})

    if encoded is not None or context.on_replay:  # Only a full graph's results are kept.
        encoder: Any = proxy._modules[name]
        stages = {key: replaced(stage, position) for position, (key, stage) in enumerate(encoder._modules.items())}
        proxy._modules[name] = shallow(encoder, _modules=stages)
    return forward(proxy, **arguments), made
