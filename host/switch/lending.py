"""Replaces an attribute for a while, during which other packs' code runs and may replace it too."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lent(owner: object, name: str, value: object) -> Iterator[None]:
    """Unlike `swapped`, this keeps what other code has assigned in the meantime. The attribute must be `owner`'s own.

    That code may have kept `value`, which must therefore act like the original once the block has ended.
    """
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            setattr(owner, name, before)
