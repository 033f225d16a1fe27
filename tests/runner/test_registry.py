"""Checks pyproject.toml with ComfyUI's own config parser."""

from onediff_comfy.runner.locate import OLDEST_COMFYUI, PACK
from onediff_comfy.runner.pinned import COMFYUI


def test_the_front_end_finds_no_conflict_on_any_machine(comfyui):
    """The front end compares accelerators with names such as "CUDA", which no classifier equals.

    An empty list means any.
    """
    from comfy_config.config_parser import extract_node_configuration

    project = extract_node_configuration(str(PACK)).project
    assert (project.supported_accelerators, project.supported_os) == ([], ["OS Independent"])


def test_the_registry_the_runner_and_the_pinned_copy_agree_on_the_oldest_comfyui(comfyui):
    from comfy_config.config_parser import extract_node_configuration

    required = extract_node_configuration(str(PACK)).project.supported_comfyui_version
    assert required == f">={OLDEST_COMFYUI}" == f">={COMFYUI.version}"
