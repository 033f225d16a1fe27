import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from onediff_comfy.runner.cli.publish import check_writable, publish
from onediff_comfy.runner.errors import RunnerError


@pytest.fixture(autouse=True)
def _private_temp(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "name, second", [("a_00001_.png", "a_00002_.png"), ("sub/b.txt", "sub/b_00002_.txt"), ("c", "c_00002_")]
)
def test_an_existing_file_is_kept(tmp_path, name, second):
    write(tmp_path / "out" / name, "old")
    write(tmp_path / "run" / name, "new")

    assert publish(tmp_path / "run", tmp_path / "out") == [tmp_path / "out" / second]
    assert (tmp_path / "out" / name).read_text() == "old" and (tmp_path / "out" / second).read_text() == "new"


def test_links_out_of_the_folder_are_not_followed(tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    out.mkdir()
    elsewhere.mkdir()
    (out / "a.png").symlink_to(elsewhere / "a.png")
    (out / "sub").symlink_to(elsewhere)
    write(tmp_path / "run" / "a.png", "new")
    write(tmp_path / "run" / "sub" / "b.png", "new")

    with pytest.raises(RunnerError, match="leads out of the output folder"):
        publish(tmp_path / "run", out)
    assert not list(elsewhere.iterdir())


def test_output_folder_below_a_file_is_rejected(tmp_path):
    write(tmp_path / "file", "")
    with pytest.raises(RunnerError, match="cannot write to the output folder"):
        check_writable(tmp_path / "file" / "out")


@pytest.mark.parametrize("name", ["x" * 300, "new/" + "x" * 300, "x/" * 3000], ids=["name", "inner-name", "path"])
def test_a_path_that_is_too_long_is_refused_before_the_run(tmp_path, name):
    with pytest.raises(RunnerError, match="too long"):
        check_writable(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_full_disk_leaves_no_partial_file_and_loses_no_file(tmp_path, monkeypatch):
    def copy_half(source, target, **_):
        Path(target).write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")

    def rename(source, target, rename=os.rename):
        if Path(target).is_relative_to(tmp_path / "out") != Path(source).is_relative_to(tmp_path / "out"):
            raise OSError(errno.EXDEV, "The output folder is on another disk")
        rename(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_half)
    monkeypatch.setattr(os, "rename", rename)
    write(tmp_path / "run" / "a.png", "new")

    with pytest.raises(RunnerError, match="No space left") as caught:
        publish(tmp_path / "run", tmp_path / "out")

    assert not list((tmp_path / "out").iterdir())
    assert Path(str(caught.value).rpartition(" are in ")[2], "a.png").read_text() == "new"
