"""Fixes a race condition in OneFlow 0.9.0 that makes short graphs segfault at random.

To launch a graph, OneFlow (1) waits until other graphs have left a queue, (2) starts the job and (3) enqueues it. A job
that ends before step 3 pops an empty queue. The library calls steps 1 and 3 through its global offset table, with the
same arguments, so we patch two entries of this process's table: step 1 enqueues, and step 3 does nothing. This removes
the wait, which is safe because the engine never has two graphs in flight.
"""

import ctypes
import sys
from pathlib import Path

_CLASS = "_ZN7oneflow2vm19LazyJobStreamPolicy"
_ARGUMENTS = "ERKSt10shared_ptrINS_9NNGraphIfEE"
_WAIT = f"{_CLASS}42WaitUntilQueueEmptyIfFrontNNGraphNotEquals{_ARGUMENTS}"
_ENQUEUE = f"{_CLASS}14EnqueueNNGraph{_ARGUMENTS}"
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def close_launch_race() -> bool:
    """Patches the loaded OneFlow library. Returns False, and changes nothing, if the build is not recognised."""
    try:
        path, start, end = _offset_table()
        library = ctypes.CDLL(path)
        wait, enqueue = _address(library, _WAIT), _address(library, _ENQUEUE)
    except (OSError, LookupError, AttributeError):
        return False
    table = ctypes.string_at(start, end - start)
    waits, enqueues = _slots(table, wait), _slots(table, enqueue)
    if len(waits) == len(enqueues) == 1:
        ctypes.c_void_p.from_address(start + waits[0]).value = enqueue
        ctypes.c_void_p.from_address(start + enqueues[0]).value = _address(ctypes.CDLL(None), "getpid")
        return True
    return not waits and len(enqueues) == 1


def _offset_table() -> tuple[str, int, int]:
    """Returns the library's path, and the start and end of its first writable mapping."""
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        bounds, permissions, *_, path = line.split(maxsplit=5)
        if permissions.startswith("rw") and Path(path).name.startswith(("liboneflow-", "liboneflow.")):
            start, end = bounds.split("-")
            return path, int(start, 16), int(end, 16)
    raise LookupError("liboneflow is not loaded")


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def _slots(table: bytes, address: int) -> list[int]:
    pointer, offsets = address.to_bytes(_POINTER_BYTES, sys.byteorder), [-1]
    while (offset := table.find(pointer, offsets[-1] + 1)) >= 0:
        offsets.append(offset)
    return [offset for offset in offsets[1:] if offset % _POINTER_BYTES == 0]
