import logging

import pytest

from onediff_comfy.runner.errors import RunnerError
from zoo import DENOISERS, NOT_BUILT, VAES, encoding, sampling


@pytest.fixture
def run(comfyui):
    """Returns a function that runs a prompt, or skips the test if this ComfyUI lacks its network."""
    from onediff_comfy.runner.bench.timing import Discard
    from zoo.building import is_available
    from zoo.nodes import NODES

    comfyui.add_nodes(NODES | {"Discard": Discard})

    def run(prompt):
        if not is_available(name := prompt["loader"]["inputs"]["name"]):
            pytest.skip(f"ComfyUI {comfyui.version} has no {name}")
        return comfyui.run(prompt)

    return run


def latents_of(result):
    samples = result.output("base")["samples"]
    return samples.unbind() if samples.is_nested else [samples]


def key_warnings(caplog):
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    return [warning for warning in warnings if "missing" in warning.lower() or "unexpected" in warning]


def test_every_family_is_built_or_has_a_reason(comfyui):
    import comfy.supported_models

    assert {family.__name__ for family in comfy.supported_models.models} <= DENOISERS.keys() | NOT_BUILT.keys()
    assert not DENOISERS.keys() & (NOT_BUILT.keys() | VAES.keys())


@pytest.mark.parametrize("name", ["WAN21_Vace", "WAN22_T2V", "LTXAV", "MiniMaxH3", "Krea2", "HunyuanVideo"])
def test_a_denoiser_loads_every_weight_and_its_output_depends_on_the_seed(run, name, caplog):
    results = [run(sampling(name, "tiny", 1, seed=seed)) for seed in (1, 2)]

    assert type(results[0].output("loader").model.model_config).__name__ == name
    assert not key_warnings(caplog)
    for first, second in zip(*map(latents_of, results), strict=True):
        assert first.isfinite().all() and second.isfinite().all() and not first.equal(second)


def test_weights_are_the_same_in_every_dtype_and_none_is_zero(comfyui):
    import torch

    from zoo.building import load_model

    wide, narrow = (
        load_model("WAN21_T2V", "tiny", model_options={"dtype": dtype}).model.diffusion_model.state_dict()
        for dtype in (torch.float32, torch.bfloat16)
    )

    assert all(weight.any() and weight.equal(narrow[key].to(weight.dtype)) for key, weight in wide.items())


def test_int8_is_the_same_model_quantised(run):
    import comfy.quant_ops

    if "int8_tensorwise" not in comfy.quant_ops.QUANT_ALGOS:
        pytest.skip("this ComfyUI has no int8 format")
    plain, quantised = (run(sampling("WAN21_T2V", "tiny", 0, form=form)) for form in ("", "int8"))

    assert quantised.output("loader").model.diffusion_model.blocks[0].ffn[0].quant_format == "int8_tensorwise"
    assert 0 < (latents_of(quantised)[0] - latents_of(plain)[0]).norm() < 0.1 * latents_of(plain)[0].norm()


@pytest.mark.parametrize("name, pictures", [("wan22_vae", (5, 64, 64, 3)), ("ltx_vae", (9, 64, 64, 3))])
def test_a_vae_decodes_and_encodes_at_its_real_compression_ratios(run, name, pictures, caplog):
    result = run(encoding(name, "tiny", 0))

    assert not key_warnings(caplog)
    assert result.output("decoded").shape == pictures and result.output("decoded").std() > 0.05
    assert latents_of(result)[0].shape == VAES[name].latents[0] and latents_of(result)[0].isfinite().all()


def test_a_size_that_an_entry_lacks_raises_an_error(run):
    with pytest.raises(RunnerError, match="AuraFlow has no size 'full'"):
        run(sampling("AuraFlow", "full", 0))
