"""What ComfyUI's own reader makes of pyproject.toml."""

from onediff_comfy.runner.locate import PACK


def test_the_front_end_finds_no_conflict_on_any_machine(comfyui):
    """It compares accelerators with "CUDA", "ROCm" and the like, which no classifier equals, and takes none as all."""
    from comfy_config.config_parser import extract_node_configuration

    project = extract_node_configuration(str(PACK)).project
    assert (project.supported_accelerators, project.supported_os) == ([], ["OS Independent"])
