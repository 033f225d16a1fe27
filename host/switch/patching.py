"""Patches an attribute temporarily, while other packs' code runs and may patch it too."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute in `vars(owner)`, and restores it on exit unless other code has replaced it since.

    `swapped`, in contrast, always restores. Other code may keep a reference to `value`, so `value` must behave like the
    original after the exit.
    """
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            setattr(owner, name, before)
