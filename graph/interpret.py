"""A low-overhead fx interpreter, which resolves argument slots and tensor lifetimes ahead of time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .effects import name_of
from .sizes import Diverged


class Step:
    """One `call_function` node, with the slots of its arguments and of the values to free after it."""

    __slots__ = ("args", "direct", "expired", "form", "function", "kwargs", "nested", "node", "slot")

    def __init__(self, node: fx.Node, function: Callable[..., Any], slots: dict[fx.Node, int]) -> None:
        self.node, self.function, self.slot = node, function, slots[node]
        self.args, self.kwargs = list(node.args), dict(node.kwargs)
        self.direct = [(i, slots[arg]) for i, arg in enumerate(node.args) if isinstance(arg, fx.Node)]
        inner: list[fx.Node] = []
        fx.node.map_arg(([arg for arg in node.args if not isinstance(arg, fx.Node)], node.kwargs), inner.append)
        self.nested = slots if inner else None
        self.expired: list[int] = []
        self.form = node.meta.get("parts") if name_of(node.target) != "squeeze" else len(node.meta["spec"].shape)
        """The recorded number of results, or the rank after a `squeeze`. Either can change with the sizes."""

    def arguments(self, values: list[Any]) -> tuple[Any, Any]:
        if (slots := self.nested) is not None:
            return fx.node.map_arg((self.node.args, self.node.kwargs), lambda node: values[slots[node]])
        args = self.args.copy()
        for position, slot in self.direct:
            args[position] = values[slot]
        return args, self.kwargs


class Interpreter:
    def __init__(self, graph: fx.Graph, resolve: Callable[[fx.Node], Any] = lambda node: node.target) -> None:
        """`resolve` returns the callable to run for a node."""
        nodes = list(graph.nodes)
        self.placeholders = [node for node in nodes if node.op == "placeholder"]
        calls = [node for node in nodes if node.op == "call_function"]
        slots = {node: slot for slot, node in enumerate(self.placeholders + calls)}
        self.steps = [Step(node, resolve(node), slots) for node in calls]
        self.outputs: list[fx.Node] = list(nodes[-1].args[0])
        self._output_slots = [slots[node] for node in self.outputs]
        last_use = {step.slot: step for step in self.steps}  # A result that nothing reads is freed at once.
        last_use |= {slots[used]: step for step in self.steps for used in step.node.all_input_nodes}
        for slot, step in last_use.items():
            if slot not in self._output_slots:
                step.expired.append(slot)

    def __call__(self, inputs: Sequence[Any], call: Callable[[Step, Any, Any], Any] | None = None) -> list[Any]:
        """Runs the graph and returns its outputs. `call`, if given, executes each step instead of its function."""
        values = [*inputs, *[None] * len(self.steps)]
        for step in self.steps:
            args, kwargs = step.arguments(values)
            made = values[step.slot] = call(step, args, kwargs) if call else step.function(*args, **kwargs)
            if step.form is not None and len(getattr(made, "shape", made)) != step.form:
                raise Diverged
            for slot in step.expired:
                values[slot] = None
            del made, args, kwargs
        return [values[slot] for slot in self._output_slots]
