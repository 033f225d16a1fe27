import pytest

from onediff_comfy.runner import locate
from onediff_comfy.runner.errors import RunnerError


def comfyui_folder(folder, version="0.33.0"):
    folder.mkdir()
    (folder / "main.py").touch()
    (folder / "comfyui_version.py").write_text(f"__version__ = {version!r}")
    return folder


def test_argument_overrides_the_variable_which_overrides_the_enclosing_comfyui(tmp_path, monkeypatch):
    named, variable, host = (comfyui_folder(tmp_path / name) for name in "abc")
    monkeypatch.setattr(locate, "PACK", host / "custom_nodes" / "any name")
    monkeypatch.setenv("COMFYUI_DIR", str(variable))
    assert locate.find_comfyui(named) == named
    assert locate.find_comfyui() == variable
    monkeypatch.delenv("COMFYUI_DIR")
    assert locate.find_comfyui() == host


def test_another_kind_of_folder_is_refused(tmp_path):
    with pytest.raises(RunnerError, match="not a ComfyUI folder"):
        locate.find_comfyui(tmp_path)


def test_an_old_comfyui_is_refused(tmp_path):
    with pytest.raises(RunnerError, match=r"is ComfyUI 0\.3\.9; update it"):
        locate.find_comfyui(comfyui_folder(tmp_path / "old", "0.3.9"))


def test_has_gpu_agrees_with_torch():
    import torch

    assert locate.has_gpu() == torch.cuda.is_available()
