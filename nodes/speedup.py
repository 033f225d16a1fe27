"""The speed-up nodes. Each returns a clone of its model, whose blocks run through an engine."""

from typing import Any

from ..host.models import controlnet, denoiser, upscaler, vae
from ..host.settings import Boosters, Settings
from .schema import BOOSTER, CATEGORY, ENGINE, IGNORED, NODE_ID, SEARCH_ALIASES, hidden_widget, socket, toggle

INPLACE = hidden_widget(toggle(True, f"{IGNORED} Branches without this node always stay stock."))


def settings(
    engine: str = "auto", custom_booster: Boosters | None = None, node_id: str | None = None, inplace: Any = None
) -> Settings:
    return Settings(engine, node_id, custom_booster or Boosters())


class ModelSpeedup:
    TITLE = "Model Speedup"
    DESCRIPTION = "Makes a diffusion model faster. The picture stays the same, with LoRAs and patches on either side."
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, faster.",)
    FUNCTION = "speed_up"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"model": socket("MODEL", "SDXL, Flux, Wan or any other diffusion model.")},
            "optional": {"custom_booster": BOOSTER, "inplace": INPLACE, "engine": ENGINE},
            "hidden": NODE_ID,
        }

    def speed_up(self, model: Any, **inputs: Any) -> tuple[Any]:
        return (denoiser.accelerate(model, settings(**inputs)),)


class ControlnetSpeedup:
    TITLE = "ControlNet Speedup"
    DESCRIPTION = "Makes a ControlNet or a Control-LoRA faster. The picture stays the same."
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The same ControlNet, faster. Connect it to Apply ControlNet.",)
    FUNCTION = "speed_up"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"control_net": socket("CONTROL_NET", "A ControlNet or a Control-LoRA.")},
            "optional": {"inplace": INPLACE, "custom_booster": BOOSTER, "engine": ENGINE},
            "hidden": NODE_ID,
        }

    def speed_up(self, control_net: Any, **inputs: Any) -> tuple[Any]:
        return (controlnet.accelerate(control_net, settings(**inputs)),)


class VaeSpeedup:
    TITLE = "VAE Speedup"
    DESCRIPTION = "Speeds up decoding, tiled decoding and encoding. The picture stays the same."
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The same VAE, faster.",)
    FUNCTION = "speed_up"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": socket("VAE", "A VAE for pictures or video.")},
            "optional": {"custom_booster": BOOSTER, "inplace": INPLACE, "engine": ENGINE},
            "hidden": NODE_ID,
        }

    def speed_up(self, **inputs: Any) -> tuple[Any]:
        return (vae.accelerate(inputs.pop("vae"), settings(**inputs)),)


class UpscaleModelSpeedup:
    TITLE = "Upscale Model Speedup"
    DESCRIPTION = "Makes an upscale model, such as an ESRGAN, faster. The picture stays the same."
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    RETURN_TYPES = ("UPSCALE_MODEL",)
    OUTPUT_TOOLTIPS = ("The same upscale model, faster.",)
    FUNCTION = "speed_up"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"upscale_model": socket("UPSCALE_MODEL", "From Load Upscale Model.")},
            "optional": {"engine": ENGINE},
            "hidden": NODE_ID,
        }

    def speed_up(self, upscale_model: Any, **inputs: Any) -> tuple[Any]:
        return (upscaler.accelerate(upscale_model, settings(**inputs)),)


NODES: dict[str, type] = {
    node.__name__: node for node in (ModelSpeedup, ControlnetSpeedup, VaeSpeedup, UpscaleModelSpeedup)
}
