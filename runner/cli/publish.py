"""Moves a finished run's files to the user's output folder.

Nodes save into a temporary folder first, because their own numbering can overwrite existing files.
"""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import RunnerError

_COUNTER = re.compile(r"(.*_)(\d{5})_", re.DOTALL)


def check_writable(folder: Path) -> None:
    """Raises `RunnerError` if `folder` cannot be created or written.

    It runs before the workflow and leaves no files.
    """
    try:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        with tempfile.TemporaryDirectory(dir=existing) as trial:
            # The system rejects an overlong name only when it is created.
            Path(trial, *(part for part in folder.absolute().relative_to(existing).parts if part != "..")).mkdir(
                parents=True, exist_ok=True
            )
    except OSError as error:
        raise RunnerError(f"cannot write to the output folder {folder}: {error.strerror}") from error


def publish(source: Path, folder: Path) -> list[Path]:
    """Moves all files from `source` to `folder`, and returns their new paths.

    It never overwrites a file, follows a symlink out of `folder`, or leaves a partial file there.
    """
    files = sorted(path for path in source.rglob("*") if path.is_file())
    try:
        return [_move(file, folder / file.relative_to(source), folder) for file in files]
    except (OSError, RunnerError) as error:
        raise RunnerError(f"cannot write to the output folder {folder}: {error}. {_rescue(source)}") from error


def _move(file: Path, wanted: Path, folder: Path) -> Path:
    if not Path(os.path.realpath(wanted.parent)).is_relative_to(os.path.realpath(folder)):
        raise RunnerError(f"{wanted.parent} is a link that leads out of the output folder; change the filename_prefix")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=wanted.parent, prefix=".") as staging:
        staged = shutil.copyfile(file, Path(staging, "file"))
        target = staged.replace(next(name for name in _names(wanted) if _create_exclusively(name)))
    file.unlink()
    return target


def _rescue(source: Path) -> str:
    """Moves the remaining files out of `source`, which is deleted at exit. Returns a sentence that says where to."""
    kept = Path(tempfile.mkdtemp(prefix="onediff-comfy-unsaved-"))
    for path in list(source.iterdir()):
        shutil.move(path, kept)
    return f"The files that are not there are in {kept}"


def _create_exclusively(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _names(wanted: Path) -> Iterator[Path]:
    """Yields `wanted`, and then the following names in ComfyUI's numbering."""
    yield wanted
    match = _COUNTER.fullmatch(wanted.stem)
    prefix, last = (match[1], int(match[2])) if match else (f"{wanted.stem}_", 1)
    for number in itertools.count(last + 1):
        yield wanted.with_stem(f"{prefix}{number:05}_")
