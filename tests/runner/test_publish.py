import pytest

from onediff_comfy.runner.cli.publish import check_writable, publish
from onediff_comfy.runner.errors import RunnerError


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


def test_a_file_is_no_output_folder(tmp_path):
    write(tmp_path / "file", "")
    with pytest.raises(RunnerError, match="cannot write to the output folder"):
        check_writable(tmp_path / "file" / "out")
