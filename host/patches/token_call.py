"""A call of one block of a diffusion transformer.

Patches between the blocks are the model's own affair. Its attention is ours if ComfyUI's choice is exact and has no
mask, and otherwise one operation that calls that choice.
"""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...deploy.call import OnBreak
from ...deploy.guards.tripwire import Tripped, allowing
from ...graph.bindings import Bindings
from ...graph.fallback import Fallback, Untrusted
from ...graph.recorder import Recorder
from ...graph.tree import PLAIN, fill, flatten
from . import attention
from .attention import OVERRIDE
from .options import WatchedCall, WatchedOptions
from .slots import name_of, trust

_BETWEEN_BLOCKS = frozenset(["post_input", "double_block", "noise_refiner"])


@dataclass
class Outcome:
    result: Any
    overwritten: dict[str, Tensor]
    """The values that the block leaves in its arguments."""
    written: dict[str, Any]
    """What it wrote into `transformer_options`."""


class TokenCall(WatchedCall):
    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], overwrites: Collection[str]
    ) -> None:
        kwargs = dict(kwargs)
        self.options: dict[str, Any] = kwargs.pop("transformer_options", None) or {}
        self._override, self.asked = self.options.get(OVERRIDE), set[str]()
        for slot, patches in self.options.get("patches", {}).items():
            if slot not in _BETWEEN_BLOCKS and patches:
                raise _runs_inside(patches[0] if isinstance(patches, list) else patches)
        if self._override is not None and not attention.only_picks(self._override):
            raise _runs_inside(self._override)
        super().__init__(module, args, kwargs)
        self.key = (self.key, self._override)
        code = getattr(type(module).forward, "__code__", None)
        self._names = code.co_varnames[1 : code.co_argcount] if code else ()
        given = dict(zip(self._names, args, strict=False)) | kwargs
        self._targets = {name: given[name] for name in overwrites if isinstance(given.get(name), Tensor)}

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Outcome:
        """The block writes to copies, so that an attempt which is given up leaves the arguments as they were."""
        copies = {name: tensor.clone() for name, tensor in self._targets.items()}
        args = [copies.get(name, value) for name, value in zip(self._names, self.args, strict=False)]
        kwargs = {name: copies.get(name, value) for name, value in self.kwargs.items()}
        covered = {"patches": {}, OVERRIDE: lambda *given, **named: self._attend(recorder, given, named)}
        options = WatchedOptions(covered, self.options, self.asked)
        result = self.module(*args, *self.args[len(args) :], **kwargs, transformer_options=options)
        self.check_what_was_read(recorder)
        return Outcome(result, copies, {name: value for name, value in options.items() if name not in covered})

    def _attend(self, recorder: Recorder | None, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        function, *args = given
        chosen, first = (self._override, (function,)) if self._override else (function, ())
        rest = {name: value for name, value in named.items() if name != "transformer_options"}
        inner = attention.unwrapped(function)
        bindings = recorder.bindings if recorder else Bindings()
        is_exact = attention.is_exact(inner, bindings)
        if not (is_exact or attention.calls_a_library(inner, bindings)):
            raise Tripped(
                Untrusted(f"{trust().owner(inner) or 'another pack'} has changed the attention"), sys._getframe()
            )
        if is_exact and not self._override and (result := attention.in_our_own_terms(args, rest)) is not None:
            return result
        outline, tensors = flatten(([_fixed(value) for value in args], {k: _fixed(v) for k, v in rest.items()}))

        def chosen_attention(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = fill(outline, tensors)
            return [chosen(*first, *args, **kwargs)]

        with allowing():
            if recorder:
                return recorder.call_as_one_operation(chosen_attention, *tensors)[0]
            return chosen_attention(*tensors)[0]

    def finish(self, outcome: Outcome) -> Any:
        self.options.update(outcome.written)
        targets = {id(value): self._targets[name].copy_(value) for name, value in outcome.overwritten.items()}
        if isinstance(outcome.result, tuple):
            return tuple([targets.get(id(value), value) for value in outcome.result])
        return targets.get(id(outcome.result), outcome.result)


def _fixed(value: Any) -> Any:
    """The number of heads may be a symbolic size, which this turns into a condition."""
    return int(value) if type(value) not in PLAIN and isinstance(value, int) else value


def _runs_inside(patch: Any) -> Fallback:
    return Fallback(f"the patch {name_of(patch)} from {trust().owner(patch) or 'ComfyUI'} runs inside each block")
