"""Starts ComfyUI in this process by running its own `main.py`, up to the point where it would listen.

The allocator, dynamic VRAM and everything else that `main.py` sets up are therefore as in a server.
"""

import importlib
import logging
import os
import runpy
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

from ..graph.swap import swapped
from .errors import RunnerError
from .locate import has_gpu

log = logging.getLogger("onediff_comfy.runner")

_VERSIONED_FLAGS = [("--disable-partner-nodes", "--disable-api-nodes"), ("--disable-assets",)]
"""Flags that only some versions of ComfyUI accept, each with its newest spelling first.

The assets system would scan the model folders in the background, while a run is being timed.
"""


def boot(folder: Path, scratch: Path, flags: Sequence[str]) -> list[str]:
    """Starts ComfyUI and returns the warnings that it logged.

    It writes under `scratch`, unless `flags` override that.
    """
    if "comfy.cli_args" in sys.modules:
        raise RunnerError("ComfyUI is already imported, and it can start only once in a process")
    on_gpu = has_gpu() and "--cpu" not in flags
    if on_gpu and "torch" in sys.modules:
        log.warning("torch was imported before ComfyUI started, so its allocator is not the one that a server has")
        flags = [*flags, "--disable-cuda-malloc"]  # torch refuses to change its allocator once it is imported.

    main = str(folder / "main.py")
    argv = [main, *_headless_flags(folder, scratch), *([] if on_gpu else ["--cpu"]), *flags]
    sys.path.insert(0, str(folder))
    # ComfyUI's logger would take over stdout and stderr, and the built-in `exit` would close stdin.
    logger = importlib.import_module("app.logger")
    with (
        captured_warnings() as warnings,
        swapped(sys, "argv", argv),
        swapped(logger, "setup_logger", lambda *_, **__: None),
    ):
        try:
            runpy.run_path(main, {"exit": sys.exit}, "__main__")
        except SystemExit as stop:
            if stop.code:
                raise RunnerError(f"ComfyUI did not start with the flags {list(flags)}") from None
        except ImportError as error:
            raise RunnerError(f"ComfyUI cannot start: {error}. Run: {install_command(folder)}") from error
    return warnings


def environment_flags() -> list[str]:
    """Returns the flags in `COMFYUI_ARGS`. Quotes group words, and backslashes are literal, for Windows paths."""
    words = shlex.shlex(os.environ.get("COMFYUI_ARGS", ""), posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return list(words)
    except ValueError as error:
        raise RunnerError(f"cannot read COMFYUI_ARGS: {error}") from None


def install_command(folder: Path) -> str:
    return f"{sys.executable} -m pip install -r {folder / 'requirements.txt'}"


def _headless_flags(folder: Path, scratch: Path) -> list[str]:
    # ComfyUI parses the command line when this module is imported, so its flags are looked up in the source.
    parser = (folder / "comfy" / "cli_args.py").read_text(encoding="utf-8")
    flags = ["--quick-test-for-ci", "--disable-all-custom-nodes"]
    for spellings in _VERSIONED_FLAGS:
        flags += [flag for flag in spellings if f'"{flag}"' in parser][:1]
    for flag, name in [("--output-directory", "output"), ("--user-directory", "user"), ("--front-end-root", "web")]:
        (scratch / name).mkdir()
        flags += [flag, str(scratch / name)]
    return [*flags, "--temp-directory", str(scratch), "--database-url", "sqlite:///:memory:"]


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collects the warnings logged inside the `with` block, and prints them only if the log is verbose."""
    root = logging.getLogger()
    buffer = BufferingHandler(capacity=sys.maxsize)
    buffer.setLevel(logging.WARNING)
    shown = root.handlers if root.isEnabledFor(logging.INFO) else []
    warnings: list[str] = []
    with swapped(root, "handlers", [*shown, buffer]):
        yield warnings
    warnings += [record.getMessage() for record in buffer.buffer]
