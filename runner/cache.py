"""File locks for the runner's entries in the cache folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from .errors import RunnerError


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Holds an inter-process lock on a cache entry while it is checked or created."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            yield
    except OSError as error:
        raise RunnerError(f"cannot write {entry}: {error}. ONEDIFF_COMFY_CACHE names another folder") from error
