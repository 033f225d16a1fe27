"""Signal handling for Ctrl-C and SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. ComfyUI and asyncio do not catch it, so the process exits with its usual clean-up."""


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
    """Makes the first Ctrl-C act like ComfyUI's Cancel button, which is always safe. The second interrupts at once."""
    import comfy.model_management

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        comfy.model_management.interrupt_current_processing()

    previous = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
