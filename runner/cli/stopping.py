"""What Ctrl-C and SIGTERM do."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """SIGTERM arrived. ComfyUI and asyncio let this through, so the process ends with its usual clean-up."""


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    previous = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}

    def terminate(*_: object) -> None:
        # A bare `except` in a node or an import can swallow the exception, so it is raised again each second.
        previous.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, terminate))
        signal.alarm(1)
        raise Terminated("terminated")

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if len(previous) > 1:
            signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def cancel_on_ctrl_c() -> Iterator[None]:
    """The first Ctrl-C acts like ComfyUI's Cancel button, which is safe at any moment. The second does not wait."""
    import comfy.model_management

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        comfy.model_management.interrupt_current_processing()

    previous = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
