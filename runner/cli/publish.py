"""Moves a finished run's files to the user's output folder.

Nodes save into a private folder first, because their own numbering does not always see the files that exist.
"""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import RunnerError

_COUNTER = re.compile(r"(.*_)(\d{5})_", re.DOTALL)


def check_writable(folder: Path) -> None:
    """Finds out before the run, and leaves nothing behind."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise RunnerError(f"cannot write to the output folder {folder}: {error.strerror}") from error


def publish(source: Path, folder: Path) -> list[Path]:
    """Never replaces a file, and never follows a link out of `folder`."""
    files = sorted(path for path in source.rglob("*") if path.is_file())
    try:
        return [_move(file, folder / file.relative_to(source), folder) for file in files]
    except OSError as error:
        raise RunnerError(f"cannot write to the output folder {folder}: {error}") from error


def _move(file: Path, wanted: Path, folder: Path) -> Path:
    if not wanted.parent.resolve().is_relative_to(folder.resolve()):
        raise RunnerError(f"{wanted.parent} is a link that leads out of the output folder; change the filename_prefix")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    target = next(name for name in _names(wanted) if _claim(name))
    shutil.move(file, target)
    return target


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _names(wanted: Path) -> Iterator[Path]:
    """The wanted name, and then the ones after it in ComfyUI's numbering."""
    yield wanted
    match = _COUNTER.fullmatch(wanted.stem)
    prefix, last = (match[1], int(match[2])) if match else (f"{wanted.stem}_", 1)
    for number in itertools.count(last + 1):
        yield wanted.with_stem(f"{prefix}{number:05}_")
