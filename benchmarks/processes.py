"""What a benchmark's driver does around its workers: it starts them, and imitates a small card."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def spawn(start: Callable[..., Any], *arguments: Any) -> ProcessPoolExecutor:
    """One fresh process, which first calls `start`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, arguments)


def compiling_into(folder: Path) -> dict[str, str]:
    """The environment of a process that keeps its compiled kernels there."""
    caches = {name: str(folder / name) for name in ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    return caches | {"TORCHINDUCTOR_COMPILE_THREADS": "4"}


@contextmanager
def only_free(nbytes: int) -> Iterator[None]:
    """This process holds the rest of the card."""
    import torch

    ballast = torch.empty(torch.cuda.mem_get_info()[0] - nbytes, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()
