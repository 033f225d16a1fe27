"""The `Call` for a block that takes `transformer_options`, which carry patches, or that is passed a function.

During recording, the block sees stubs in place of the patches. A converted patch runs under the recorder. Any other
patch is a graph break, and is always called with the live options plus what the block would have added to them.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ...deploy.call import OnBreak
from ...deploy.guards.tripwire import allowing
from ...deploy.report import Report
from ...engines.base import Engine
from ...graph.bindings import Bindings
from ...graph.recorder import Recorder
from ...graph.tree import PLAIN, Constant, fill, flatten
from ...register_comfy.patches import function_of
from . import attention
from .attention import OVERRIDE
from .functions import FUNCTIONS, Passed, PassedFunctions, lower
from .options import CallWithOptions, Effects, WatchedOptions
from .slots import BETWEEN_BLOCKS, SLOTS, Site, inputs_of, name_of, patches_for, slots_with, trust

_ATTENTION, _PASSED, _OPTIONS = "attention", "passed function", "transformer_options"
_RETURNED_OPTIONS = Constant(_OPTIONS)
"""A placeholder for the options in the dict that a patch returns."""


@dataclass
class Options:
    """A placeholder for an options dict among a graph break's arguments."""

    copy: int | None
    """The number of the block's `extra_options` copy, or None for `transformer_options` itself."""
    added: dict[str, Any]
    has_patches: bool = True
    """Whether the dict holds the patch tables. A UNet leaves them out of its copies."""


_signatures: weakref.WeakKeyDictionary[Callable[..., Any], list[str]] = weakref.WeakKeyDictionary()


def _parameters(forward: Callable[..., Any]) -> list[str]:
    if forward not in _signatures:
        _signatures[forward] = list(inspect.signature(forward).parameters)[1:]
    return _signatures[forward]


def block_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], engine: Engine) -> "BlockCall | None":
    """Returns a `BlockCall`, or None for a block that takes neither options nor a function."""
    names = _parameters(module.__class__.forward)
    at = names.index(_OPTIONS) if _OPTIONS in names else len(args)
    named = dict(zip(names[at:], args[at:], strict=False), **kwargs)
    options = named.pop(_OPTIONS, {} if _OPTIONS in names else None)
    if isinstance(options, dict):
        return BlockCall(module, args[:at], named, options, engine)
    has_functions = not FUNCTIONS.isdisjoint(map(type, (*args, *kwargs.values())))
    return BlockCall(module, args, kwargs, None, engine) if has_functions else None


class BlockCall(CallWithOptions):
    _run: "_Run | None" = None
    """The execution of the block's Python code that is in progress."""

    def __init__(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: dict[str, Any] | None,
        engine: Engine,
    ) -> None:
        self.options, self.takes_options, self.engine = {} if options is None else options, options is not None, engine
        self.patches, self._functions = patches_for(self.options), PassedFunctions(self.options)
        if not FUNCTIONS.isdisjoint(map(type, (*args, *kwargs.values()))):
            lift = self._functions.lift
            args, kwargs = tuple(map(lift, args)), {name: lift(value) for name, value in kwargs.items()}
        super().__init__(module, args, kwargs, inputs_of(self.patches.values()))
        self.asked, self.present = {}, {}
        self._copies: dict[int, dict[str, Any]] = {}
        self._opaque: dict[Hashable, Any] = {}
        self.override = self.options.get(OVERRIDE)
        self._slots = self._snapshot_slots()
        self.selects_backend = self.override is not None and attention.only_selects_backend(self.override)
        override = self.override if self.selects_backend else self.override is not None
        self.key = (self.key, tuple([(site, patch.key) for site, patch in self.patches.items()]), override)

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Effects:
        return self._execute(_Run(self, on_break, recorder))

    def resume(self, on_break: OnBreak) -> Any:
        return self._execute(_Resumed(self, on_break))

    def _execute(self, run: "_Run") -> Any:
        self._run = run
        try:
            return run.outcome()
        finally:
            self._run = None

    def on_playback_end(self) -> None:
        if isinstance(self._run, _Resumed):
            self._run.remove_stubs()

    def patches_are_unchanged(self) -> bool:
        return self._snapshot_slots() == self._slots

    def _snapshot_slots(self) -> list[Any]:
        """Returns the current override and patches. `patches_replace` is large, so only its entry count is included."""
        lists, tables = (self.options.get(kind, {}) for kind in SLOTS)
        patches = [(slot, *each) for slot, each in lists.items() if slot not in BETWEEN_BLOCKS and type(each) is list]
        return [self.options.get(OVERRIDE), patches, sum(map(len, tables.values()))]

    def symbol_for(self, value: Any) -> Any:
        return (self._run and self._run.symbol_for(value)) or super().symbol_for(value)

    def invoke(self, site: Any, arguments: Any) -> Any:
        args = [self.resolve(value) for value in arguments[0]]
        kwargs = {name: self.resolve(value) for name, value in arguments[1].items()}
        if site == _ATTENTION:
            function = args.pop(0)
        elif site == _PASSED:
            function, _, *args = args
        else:
            function = self.override if site == OVERRIDE else self.patches[site].function
        self._opaque[id(function)] = function
        return _swapped(function(*args, **kwargs), self.options, _RETURNED_OPTIONS)

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Constant):
            return value.value() if type(value.value) is weakref.ref else value.value
        if isinstance(value, Passed):
            return self._functions.originals[value.number.value]  # type: ignore[call-overload]
        if type(value) is dict:
            return {name: self.resolve(item) for name, item in value.items()}
        if not isinstance(value, Options):
            return super().resolve(value)
        if value.copy is None:
            self.options.update(value.added)
            return self.options
        if value.copy not in self._copies:  # Patches in one layer share one dict, and some store state in it.
            self._copies[value.copy] = {
                k: v for k, v in self.options.items() if value.has_patches or k not in SLOTS
            } | value.added
        return self._copies[value.copy]

    def describe(self, outcome: Effects, report: Report) -> None:
        super().describe(outcome, report)
        for function in self._opaque.values():
            report.ran_as_python(name_of(function), trust().owner(function))


class _Run:
    """One execution of the block's Python code, with stubs in place of its patches."""

    def __init__(self, call: BlockCall, on_break: OnBreak, recorder: Recorder | None) -> None:
        self._call, self._on_break, self._recorder = call, on_break, recorder
        self._copies: list[dict[str, Any]] = []
        self._options = call.options
        self._exports: list[tuple[Site, dict[str, Any]]] = []
        self._converted: list[str] = []
        self._functions: dict[int, tuple[Any, Passed]] = {}
        self._bindings = recorder.bindings if recorder else Bindings()
        self._is_exact = cache(partial(attention.is_exact, bindings=self._bindings))

    def outcome(self) -> Any:
        call, shown = self._call, self._stubs()
        shown |= {"block": call.options["block"]} if "block" in call.options else {}
        self._options = options = WatchedOptions(shown, {*shown, "block"}, call)
        try:
            return Effects(self._call_block(), options.written, self._exports, self._converted)
        finally:
            options.clear()  # A pack may keep the dict, and the stubs would keep the block alive.

    def _call_block(self) -> Any:
        call, rebuilt = self._call, partial(lower, options=self._options, stub=self._stub, made=self._functions)
        options = {_OPTIONS: self._options} if call.takes_options else {}
        try:
            return call.module(*map(rebuilt, call.args), **{k: rebuilt(v) for k, v in call.kwargs.items()}, **options)
        finally:
            self._functions.clear()

    def _stub(self, function: Passed) -> Callable[..., Any]:
        """Returns a stub that calls `function` at a graph break.

        The stub also passes the options, because the function may hold the live dict and must see the block's writes.
        """
        return partial(self._break, _PASSED, function, self._options)

    def _stubs(self) -> dict[str, Any]:
        patches = self._call.patches
        stubs = {site: partial(self._convert if p.converter else self._break, site) for site, p in patches.items()}
        return {**slots_with(dict(stubs), self._call.options.get("block")), OVERRIDE: self._overridden}

    def _break(self, site: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        result = self._on_break(site, ([self._mark(a) for a in args], {k: self._mark(v) for k, v in kwargs.items()}))
        return _swapped(result, _RETURNED_OPTIONS, self._options)

    def _mark(self, value: Any) -> Any:
        if symbol := self._call.symbol_for(value):
            return symbol
        return {name: self._mark(item) for name, item in value.items()} if type(value) is dict else value

    def symbol_for(self, value: Any) -> Options | Passed | None:
        if value is self._options:
            return Options(None, _added(value))
        if not _is_options(value):
            return self._functions.get(id(value), (None, None))[1]
        if not self._copies or self._copies[-1] is not value:
            self._copies.append(value)
        return Options(len(self._copies), _added(value), dict.__contains__(value, "patches"))

    def _convert(self, site: Site, *args: Any) -> Any:
        call, patch = self._call, self._call.patches[site]
        converter = patch.converter
        assert converter is not None
        read = {name: call.options[name] for name in converter.reads + patch.prepared.reads if name in call.options}
        args = tuple(WatchedOptions(shown := read | _added(a), shown, call) if _is_options(a) else a for a in args)
        before, codes = (
            converter.exported(patch.function),
            (function_of(patch.function).__code__, *patch.prepared.codes),
        )
        subjects = (patch.prepared, self._attend) if converter.prepare else (patch.function,)
        owners = set(map(trust().owner_of_code, codes))
        converting = self._recorder.converting(converter.name, owners) if self._recorder else nullcontext()
        with converting, allowing(owners):
            result = converter.convert(*subjects, *args)
        self._exports.append((site, converter.assigned_since(patch.function, before)))
        self._converted.append(converter.name)
        return result

    def _overridden(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call.override is None:
            function, settings = attention.preferred(sys._getframe(1)) or (function, {})
            return self._attend(function, *args, **settings | kwargs)
        if (
            call.selects_backend
            and (result := self._call_backend(call.override, (function,), args, kwargs)) is not None
        ):
            return result
        return self._break(OVERRIDE, _by_reference(function), *args, **kwargs)

    def _attend(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        inner, result = attention.unwrapped(function), None
        if is_exact := self._is_exact(inner):
            result = attention.convert_call(args, kwargs)
        if result is None and (is_exact or attention.calls_a_library(inner, self._bindings)):
            result = self._call_backend(inner, (), args, kwargs)
        return self._break(_ATTENTION, _by_reference(function), *args, **kwargs) if result is None else result

    def _call_backend(
        self, function: Any, first: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls the user's attention function as one operation. Returns None if the engine cannot put it in a graph."""
        named = {name: _specialize(value) for name, value in kwargs.items() if name != "transformer_options"}
        recorder, (outline, tensors) = self._recorder, flatten(([*map(_specialize, args)], named))

        def chosen_attention(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = fill(outline, tensors)
            return [function(*first, *args, **kwargs)]

        with recorder.paused() if recorder else nullcontext(), allowing():
            adopted = self._call.engine.adopt(function, chosen_attention, tensors)
        if adopted is None:
            return None
        self._converted.append(name_of(function))
        with allowing():
            return (recorder.call_as_one_operation(adopted, *tensors) if recorder else adopted(*tensors))[0]


class _Resumed(_Run):
    """An execution on the live options, which hold stubs only until every patch that already ran is played back."""

    def __init__(self, call: BlockCall, on_break: OnBreak) -> None:
        super().__init__(call, on_break, None)
        self._has_stubs = True
        self._live = {name: call.options[name] for name in (*SLOTS, OVERRIDE) if name in call.options}

    def outcome(self) -> Any:
        self._call.options.update(self._stubs())
        try:
            return self._call_block()
        finally:
            self.remove_stubs()

    def remove_stubs(self) -> None:
        self._has_stubs = False
        for name in {*SLOTS, OVERRIDE} - self._live.keys():
            self._call.options.pop(name, None)
        self._call.options.update(self._live)

    def _convert(self, site: Site, *args: Any) -> Any:
        """Runs the patch at a graph break once the stubs are removed, since the current layer may still hold one."""
        return super()._convert(site, *args) if self._has_stubs else self._break(site, *args)


def _by_reference(function: Any) -> Constant:
    """Wraps `function`, weakly if it is a Python function: it may close over a model, which recordings outlive."""
    return Constant(weakref.ref(function) if isinstance(function, FunctionType) else function)


def _swapped(result: Any, old: Any, new: Any) -> Any:
    if type(result) is dict and any(item is old for item in result.values()):
        return {name: new if item is old else item for name, item in result.items()}
    return result


def _specialize(value: Any) -> Any:
    """Converts a symbolic size, such as the number of heads, to an int, which makes its value a condition."""
    return int(value) if type(value) not in PLAIN and isinstance(value, int) else value


def _is_options(value: Any) -> bool:
    return isinstance(value, dict) and dict.__contains__(value, OVERRIDE)


def _added(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in (*SLOTS, OVERRIDE, "block")}
