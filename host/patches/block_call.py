"""A call of a ComfyUI transformer, whose options carry patches.

While it is recorded, the block sees stubs in place of the patches. A converted patch runs under the recorder; any
other is a graph break, and is always called with the live options plus what the block would have added to them.
"""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ...deploy.call import Call, OnBreak
from ...deploy.report import Report
from ...graph.bindings import Bindings
from ...graph.fallback import Reason
from ...graph.recorder import Recorder
from ...graph.tree import Constant
from ...register_comfy.attention import attention
from ...register_comfy.patches import assign
from .options import WatchedOptions
from .slots import SLOTS, Site, patches_for, slots_with, trust

_OVERRIDE = "optimized_attention_override"
_ATTENTION = "attention"
_EXACT_ATTENTION = {f"attention_{kind}" for kind in ("basic", "sub_quad", "split", "pytorch", "xformers", "flash")}
_ATTENTION_OPTIONS = {"attn_precision", "transformer_options", "_inside_attn_wrapper"}
_LARGEST_ATTENTION_BATCH = 2**15


@dataclass
class Options:
    """Stands for an options dict among a graph break's arguments."""

    copy: int | None
    """Which of the block's `extra_options` copies it is; None for `transformer_options` itself."""
    added: dict[str, Any]


@dataclass
class Outcome:
    result: Any
    written: dict[str, Any]
    """What the block wrote into `transformer_options`."""
    exports: list[tuple[Site, dict[str, Any]]]
    converted: list[str]


class TransformerCall(Call):
    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(kwargs)
        self.options: dict[str, Any] = kwargs.pop("transformer_options", {})
        if args and isinstance(args[-1], dict):
            args, self.options = args[:-1], args[-1]
        super().__init__(module, args, kwargs)
        self.patches = patches_for(self.options)
        self.asked: set[str] = set()
        self._copies: dict[int, dict[str, Any]] = {}
        self._opaque: set[str] = set()
        self.key = (self.key, tuple([(site, p.key) for site, p in self.patches.items()]), _OVERRIDE in self.options)

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Outcome:
        outcome = _Run(self, on_break, recorder).outcome()
        if recorder and not self.meets(self.assumptions()):
            names = ", ".join(sorted(self.asked & self.options.keys()))
            recorder.fall_back(Reason(f"the block reads the option {names}"))
        return outcome

    def assumptions(self) -> frozenset[str]:
        """The options that the block looked up and did not find."""
        return frozenset(self.asked)

    def meets(self, assumptions: Any) -> bool:
        return not any(name in self.options for name in assumptions)

    def invoke(self, site: Any, arguments: Any) -> Any:
        args = [self._live(value) for value in arguments[0]]
        kwargs = {name: self._live(value) for name, value in arguments[1].items()}
        if site != _ATTENTION:
            function = self.patches[site].function
        else:
            function = self.options[_OVERRIDE] if _OVERRIDE in self.options else args.pop(0)
        self._opaque.add(getattr(function, "__name__", type(function).__name__))
        return function(*args, **kwargs)

    def _live(self, value: Any) -> Any:
        if isinstance(value, Constant):
            return value.value
        if not isinstance(value, Options):
            return value
        if value.copy is None:
            self.options.update(value.added)
            return self.options
        if value.copy not in self._copies:  # Patches in one layer share one dict, and some leave notes in it.
            self._copies[value.copy] = {k: v for k, v in self.options.items() if k not in SLOTS} | value.added
        return self._copies[value.copy]

    def describe(self, outcome: Outcome, report: Report) -> None:
        report.converted.update(outcome.converted)
        report.opaque.update(self._opaque)

    def finish(self, outcome: Outcome) -> Any:
        self.options.update(outcome.written)
        for site, values in outcome.exports:
            assign(self.patches[site].function, values)
        return outcome.result


class _Run:
    """One pass through the block's own code."""

    def __init__(self, call: TransformerCall, on_break: OnBreak, recorder: Recorder | None) -> None:
        self._call, self._on_break, self._recorder = call, on_break, recorder
        self._copies: list[dict[str, Any]] = []
        self._exports: list[tuple[Site, dict[str, Any]]] = []
        self._converted: list[str] = []
        self._exact: dict[Any, bool] = {}

    def outcome(self) -> Outcome:
        call, block = self._call, self._call.options.get("block")
        stubs = {site: partial(self._convert if p.converter else self._break, site) for site, p in call.patches.items()}
        covered = {**slots_with(dict(stubs), block), _OVERRIDE: self._attention, "block": block}
        options = WatchedOptions(covered, call.options, call.asked)
        result = call.module(*call.args, **call.kwargs, transformer_options=options)
        return Outcome(result, _added(options), self._exports, self._converted)

    def _break(self, site: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_break(site, ([self._mark(a) for a in args], {k: self._mark(v) for k, v in kwargs.items()}))

    def _mark(self, value: Any) -> Any:
        if not _is_options(value):
            return value
        if isinstance(value, WatchedOptions):
            return Options(None, _added(value))
        if not self._copies or self._copies[-1] is not value:
            self._copies.append(value)
        return Options(len(self._copies), _added(value))

    def _convert(self, site: Site, *args: Any) -> Any:
        call, patch = self._call, self._call.patches[site]
        converter = patch.converter
        assert converter is not None
        read = {name: call.options[name] for name in converter.reads if name in call.options}
        args = tuple(WatchedOptions(read | _added(a), call.options, call.asked) if _is_options(a) else a for a in args)
        before = converter.exported(patch.function)
        with (
            self._recorder.converting(converter.name, patch.function.__code__.co_filename)
            if self._recorder
            else nullcontext()
        ):
            result = converter.convert(patch.function, *args)
        self._exports.append((site, converter.assigned_since(patch.function, before)))
        self._converted.append(converter.name)
        return result

    def _attention(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's exact attention functions become one operation. An approximate or a chosen one runs as it is."""
        plain = len(args) == 4 and kwargs.keys() <= _ATTENTION_OPTIONS and _OVERRIDE not in self._call.options
        if plain and self._is_exact(function) and args[1].shape[0] == args[0].shape[0] <= _LARGEST_ATTENTION_BATCH:
            return attention(*args)
        return self._break(_ATTENTION, Constant(function), *args, **kwargs)

    def _is_exact(self, function: Any) -> bool:
        """Goes by the code, because `functools.wraps` gives a replacement the name of the function that it replaces."""
        if function not in self._exact:
            bindings = self._recorder.bindings if self._recorder else Bindings()
            name = getattr(getattr(function, "__code__", None), "co_name", None)
            self._exact[function] = name in _EXACT_ATTENTION and trust().reach(function, bindings)
        return self._exact[function]


def _is_options(value: Any) -> bool:
    return isinstance(value, dict) and _OVERRIDE in value


def _added(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in (*SLOTS, _OVERRIDE, "block")}
