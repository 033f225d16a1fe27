"""Imports OneFlow on first use, and undoes the import's side effects on the process."""

import atexit
import ctypes
import importlib
import logging
import os
import re
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .race import close_launch_race

log = logging.getLogger("onediff_comfy")

lock = threading.RLock()
"""Guards every use of OneFlow, whose graph builder is global."""

_SINGLE_PROCESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}
_FATAL_LOGS_ONLY = {"GLOG_minloglevel": "3"}
_IMPORT_WARNING = re.compile(rb"libibverbs not available.*\n")
_SIGACTION_BYTES = 256
_EXIT_WAIT_SECONDS = 30


def load() -> Any:
    """Returns the `oneflow` module. A failed import is not retried: a half-loaded OneFlow aborts the process."""
    with lock:
        imported = _import()
    if isinstance(imported, Exception):
        raise ImportError(f"{type(imported).__name__}: {imported}") from imported
    return imported


@cache
def _import() -> Any:
    try:
        with _keep_ctrl_c(), _keep_exit_hooks(), _private_environment(), _without_import_warning():
            flow = _import_quietly()
    except Exception as error:
        return error
    if not close_launch_race():
        log.warning("OneFlow %s is not the tested build, and may crash at random on short graphs.", flow.__version__)
    # OneFlow's own exit handler, which runs after this one, tears down graphs that another thread may be calling.
    atexit.register(lock.acquire, timeout=_EXIT_WAIT_SECONDS)
    return flow


def _import_quietly() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module("oneflow")


@contextmanager
def _keep_ctrl_c() -> Iterator[None]:
    """Restores the SIGINT handler, which OneFlow replaces with an immediate exit.

    It calls libc's `sigaction`, because `signal.signal` works only on the main thread.
    """
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(signal.SIGINT, None, saved)
    try:
        yield
    finally:
        sigaction(signal.SIGINT, saved, None)


@contextmanager
def _keep_exit_hooks() -> Iterator[None]:
    hooks = sys.exit, sys.excepthook
    try:
        yield
    finally:
        sys.exit, sys.excepthook = hooks


@contextmanager
def _private_environment() -> Iterator[None]:
    """Sets up a single-process environment. With an inherited `WORLD_SIZE`, OneFlow would wait for peers forever."""
    saved = {name: os.environ.get(name) for name in (*_SINGLE_PROCESS, *_FATAL_LOGS_ONLY, "CUDA_MODULE_LOADING")}
    os.environ.update({**_FATAL_LOGS_ONLY, **{name: value for name, value in saved.items() if value is not None}})
    os.environ.update(_SINGLE_PROCESS)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _without_import_warning() -> Iterator[None]:
    """Filters the libibverbs warning that OneFlow prints on import out of stderr, and forwards all other output."""
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            stderr.write(_IMPORT_WARNING.sub(b"", captured.read()))
