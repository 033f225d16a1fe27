"""The errors that the runner shows to its user, each as one message."""


class RunnerError(Exception):
    """An error that the user can fix. The message names the cause."""


class NodeError(RunnerError):
    """A node is invalid or raised an exception. If it raised, that exception is the `__cause__`."""

    def __init__(self, node_id: str, class_type: str, cause: str) -> None:
        super().__init__(node_id, class_type, cause)  # Unpickling rebuilds the error from these arguments.
        self.node_id = node_id
        self.class_type = class_type

    def __str__(self) -> str:
        return "node {} ({}): {}".format(*self.args)


class UnknownNode(RunnerError):
    """A workflow uses a type of node that is not loaded."""


class Interrupted(RunnerError):
    """The run was stopped through ComfyUI's interrupt flag."""
