"""Parses the command line, runs the command, prints its output and returns the exit status."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from ..errors import Interrupted, NodeError, RunnerError
from . import bench, doctor, run
from .overrides import Override
from .stopping import Terminated, unwind_on_sigterm

FAILED, INTERRUPTED, TERMINATED = 1, 130, 143


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    _set_up_log(options.verbose)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not fit the terminal's encoding.
    try:
        with unwind_on_sigterm(), redirect_stdout(sys.stderr):  # Nodes print; stdout is kept for the report.
            output = options.command(options)
    except (Interrupted, KeyboardInterrupt) as stop:
        _print_error(Interrupted(str(stop) or "interrupted"), options.json)
        return TERMINATED if isinstance(stop, Terminated) else INTERRUPTED
    except (RunnerError, OSError) as error:
        _print_error(error, options.json)
        return FAILED
    print(json.dumps(output.data, indent=2) if options.json else "\n".join(output.lines))
    return 0 if output.ok else FAILED


def _print_error(error: Exception, as_json: bool) -> None:
    print(f"error: {error}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": str(error), "node": error.node_id if isinstance(error, NodeError) else None}))


def _set_up_log(verbose: bool) -> None:
    handler = logging.StreamHandler()
    logging.basicConfig(level=logging.INFO if verbose else logging.WARNING, format="%(message)s", handlers=[handler])
    logging.getLogger("onediff_comfy.runner").setLevel(logging.INFO)
    if not verbose:
        handler.addFilter(lambda record: not _reported_later(record))


def _reported_later(record: logging.LogRecord) -> bool:
    """Returns True for a record that the command prints later: a node's traceback, or one of our status lines."""
    is_traceback = record.name == "root" and record.levelno >= logging.ERROR
    return is_traceback or (record.name == "onediff_comfy" and record.module == "tracking")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--comfyui",
        metavar="DIR",
        help="default: $COMFYUI_DIR, else the ComfyUI that the pack is installed in, else a pinned copy",
    )
    common.add_argument("--json", action="store_true", help="print the report as JSON")
    common.add_argument("--verbose", action="store_true", help="show ComfyUI's whole log, with tracebacks")

    parser = argparse.ArgumentParser(prog="onediff-comfy", epilog="ComfyUI's own flags go in $COMFYUI_ARGS.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("run", parents=[common], help="run a workflow without a server")
    command.set_defaults(command=run.run)
    add = command.add_argument
    add(
        "workflow",
        nargs="?",
        type=Path,
        help="JSON in UI or API format, a PNG or a WebP; default: SDXL + SAG + ControlNet",
    )
    add("--output", metavar="DIR", type=Path, default=Path("output"), help="default: ./output")
    add("--accelerate", action="store_true", help="speed up the models that have no speed-up node, as the switch does")
    add("--engine", help="auto, oneflow or cuda, for all of the pack's nodes")
    add("--stand-ins", choices=["tiny", "full"], help="use seeded weights in place of the model files")
    add("--compare", action="store_true", help="also run without the pack's nodes; report the error and the speed")
    add(
        "--set",
        metavar="NODE.INPUT=VALUE",
        type=Override.parse,
        action="append",
        default=[],
        help="override an input; NODE is an id, a title or a type",
    )
    add("--pack", action="append", default=[], help="load another node pack: a path, or a name in custom_nodes")

    command = commands.add_parser("doctor", parents=[common], help="check the installation and the engines")
    command.set_defaults(command=doctor.doctor)

    command = commands.add_parser("bench", parents=[common], help="time stock against this pack on this machine")
    command.set_defaults(command=bench.bench)
    add = command.add_mutually_exclusive_group().add_argument
    add("--checkpoint", metavar="NAME", help="default: the first SDXL checkpoint, else SD, else a stand-in")
    add("--stand-ins", choices=["tiny", "full"], help="use seeded weights")
    command.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    return parser
