"""Opt-in speed-ups that change the picture. These nodes only describe them; the speed-up nodes apply them."""

from typing import Any

from ..host.settings import Boosters, DeepCache, Quantization
from ..host.status import tracking
from .schema import CATEGORY, IGNORED, NODE_ID, integer, socket

LOSSY = "Lossy: it changes the picture, and its effect on real pictures has not been measured."

DEEP_CACHE_INPUTS = {
    "cache_interval": integer(3, 1, 1000, "Run the whole UNet once in this many steps. 1 caches nothing."),
    "cache_layer_id": integer(0, 0, 12, "The UNet level at which the cached part starts. Higher is closer and slower."),
    "cache_block_id": integer(1, 0, 12, "The block within that level. Higher is closer and slower."),
    "start_step": integer(0, 0, 1000, "Where caching starts, on the noise schedule of 1000 steps (0 is pure noise)."),
    "end_step": integer(1000, 0, 1000, "Where caching ends, on the same schedule. These are not sampler steps."),
}


def deep_cache(
    cache_interval: int, cache_layer_id: int, cache_block_id: int, start_step: int, end_step: int
) -> DeepCache:
    if start_step > end_step:
        raise ValueError(f"DeepCache's start_step ({start_step}) is after its end_step ({end_step}).")
    return DeepCache(cache_interval, cache_layer_id, cache_block_id, start_step, end_step)


class OneFlowDeepcacheBooster:
    TITLE = "DeepCache Booster (lossy) - OneDiff"
    DESCRIPTION = f"Reuses the UNet's deep features for a few steps at a time. {LOSSY}"
    CATEGORY = CATEGORY
    RETURN_TYPES = ("DeepCacheBooster",)
    OUTPUT_TOOLTIPS = ("Connect it to Apply Model Booster.",)
    FUNCTION = "describe"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": DEEP_CACHE_INPUTS}

    def describe(self, **widgets: int) -> tuple[DeepCache]:
        return (deep_cache(**widgets),)


class OneDiffOnlineQuantizationBooster:
    TITLE = "Quantization Booster (lossy) - OneDiff"
    DESCRIPTION = f"Runs large matrix multiplications in fp8, on cards that have it, with no calibration run. {LOSSY}"
    CATEGORY = CATEGORY
    RETURN_TYPES = ("QuantizationBooster",)
    OUTPUT_TOOLTIPS = ("Connect it to Apply Model Booster.",)
    FUNCTION = "describe"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        share = "The share of each block's eligible linear layers to quantise, in percent."
        density = "Linear layers that do less arithmetic than this for each value they move stay exact."
        convolutions = f"{IGNORED} Convolutions stay exact."
        return {
            "required": {
                "quantized_conv_percentage": integer(100, 0, 100, convolutions),
                "quantized_linear_percentage": integer(100, 0, 100, share),
                "conv_compute_density_threshold": integer(100, 0, 2000, convolutions),
                "linear_compute_density_threshold": integer(300, 0, 2000, density),
            }
        }

    def describe(
        self,
        quantized_conv_percentage: int,
        quantized_linear_percentage: int,
        conv_compute_density_threshold: int,
        linear_compute_density_threshold: int,
    ) -> tuple[Quantization]:
        return (Quantization(quantized_linear_percentage, linear_compute_density_threshold),)


class OneDiffModelBooster:
    TITLE = "Apply Model Booster - OneDiff"
    DESCRIPTION = "Gathers boosters for the custom_booster input of a speed-up node or loader."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("CUSTOM_BOOSTER",)
    OUTPUT_TOOLTIPS = ("Connect it to Model Speedup or Load Checkpoint - OneDiff.",)
    FUNCTION = "gather"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        optional = {
            "quantization_booster": socket("QuantizationBooster", "From Quantization Booster. Lossy."),
            "deepcache_booster": socket("DeepCacheBooster", "From DeepCache Booster. Lossy."),
            "torchcompile_booster": socket("TorchCompileBooster", "From an onediff workflow. It changes nothing."),
        }
        return {"required": {}, "optional": optional, "hidden": NODE_ID}

    def gather(
        self,
        quantization_booster: Quantization | None = None,
        deepcache_booster: DeepCache | None = None,
        torchcompile_booster: None = None,
        node_id: str | None = None,
    ) -> tuple[Boosters]:
        named = {"DeepCache": deepcache_booster, "quantisation": quantization_booster}
        lossy = " and ".join(name for name, booster in named.items() if booster)
        asked = f"Asks for {lossy} (lossy). The speed-up node says what was applied."
        tracking.say(node_id, asked if lossy else "No lossy booster: the picture is kept.")
        return (Boosters(deep_cache=deepcache_booster, quantization=quantization_booster),)


NODES: dict[str, type] = {
    node.__name__: node for node in (OneFlowDeepcacheBooster, OneDiffOnlineQuantizationBooster, OneDiffModelBooster)
}
