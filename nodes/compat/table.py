"""The ids, inputs and widget order of onediff's nodes that exist here only for compatibility."""

from typing import Any

from ...host.settings import Boosters
from ..boosters import DEEP_CACHE_INPUTS, LOSSY, deep_cache
from ..loaders import OneDiffCheckpointLoaderSimple
from ..schema import BOOSTER, ENGINE, IGNORED, choice, hidden_widget, socket, text, toggle
from ..speedup import ControlnetSpeedup, ModelSpeedup
from .legacy import Implementation, Inputs, LegacyNode

_NO_OP = "Does nothing. You can delete this node."
_LOADS_NOTHING = "Loads nothing and speeds nothing up. Put {} Speedup in its place."
_OUR_ENGINE = "Does nothing: {} is not used, and the speed-up node chooses the engine. You can delete this node."

_MODEL = {"model": socket("MODEL", "The diffusion model.")}
_VAE = {"vae": socket("VAE", "The VAE.")}
_CONTROL_NET = {"control_net": socket("CONTROL_NET", "The ControlNet.")}
_SAMPLES = {"samples": socket("LATENT", "The latent.")}
_STATIC_MODE = {"static_mode": choice(["enable", "disable"], IGNORED)}
_GRAPH = {"graph": choice(["automatic"], IGNORED)}
_FULLGRAPH = {"fullgraph": toggle(False, IGNORED)}
_DOCS_LINK = {"docs_link": text("", IGNORED)}
_ENGINE = {"engine": ENGINE}


def _with_deep_cache(run: Implementation) -> Implementation:
    def boosted(**inputs: Any) -> tuple[Any, ...]:
        booster = Boosters(deep_cache=deep_cache(**{name: inputs.pop(name) for name in DEEP_CACHE_INPUTS}))
        return run(custom_booster=booster, **inputs)

    return boosted


def _graph_loader(title: str, subject: Inputs) -> LegacyNode:
    returns = tuple(kind for kind, _ in subject.values())
    return LegacyNode(f"{title} Graph Loader", _LOADS_NOTHING.format(title), {**subject, **_GRAPH}, returns)


def _graph_saver(title: str, sockets: Inputs, prefix: str) -> LegacyNode:
    return LegacyNode(f"{title} Graph Saver", _NO_OP, {**sockets, "filename_prefix": text(prefix, IGNORED)})


TABLE = {
    "ControlNetSpeedup": LegacyNode(
        "ControlNet Speedup (0.12)",
        "The old spelling of ControlNet Speedup. It does the same.",
        _CONTROL_NET | _STATIC_MODE,
        ("CONTROL_NET",),
        ControlnetSpeedup().speed_up,
        _ENGINE,
    ),
    "SVDSpeedup": LegacyNode(
        "SVD Speedup",
        "Does the same as Model Speedup, which also takes Stable Video Diffusion.",
        _MODEL | {"inplace": hidden_widget(toggle(False, IGNORED)), "cache_name": text("svd", IGNORED)},
        ("MODEL",),
        ModelSpeedup().speed_up,
        {"custom_booster": BOOSTER} | _ENGINE,
    ),
    "ModuleDeepCacheSpeedup": LegacyNode(
        "Model DeepCache Speedup (lossy)",
        f"Model Speedup with a DeepCache Booster built in. {LOSSY}",
        _MODEL | _STATIC_MODE | DEEP_CACHE_INPUTS,
        ("MODEL",),
        _with_deep_cache(ModelSpeedup().speed_up),
        _ENGINE,
    ),
    "OneDiffDeepCacheCheckpointLoaderSimple": LegacyNode(
        "Load Checkpoint with DeepCache (lossy)",
        f"Load Checkpoint - OneDiff with a DeepCache Booster built in. {LOSSY}",
        lambda: OneDiffCheckpointLoaderSimple.INPUT_TYPES()["required"] | _STATIC_MODE | DEEP_CACHE_INPUTS,
        ("MODEL", "CLIP", "VAE"),
        _with_deep_cache(OneDiffCheckpointLoaderSimple().load),
        _ENGINE,
    ),
    "OneDiffTorchCompileBooster": LegacyNode(
        "Torch Compile Booster",
        _OUR_ENGINE.format("torch.compile"),
        {
            **_FULLGRAPH,
            "dynamic": toggle(False, IGNORED),
            "backend": choice(["inductor"], IGNORED),
            "mode": choice(["default"], IGNORED),
            "disable": toggle(False, IGNORED),
            **_DOCS_LINK,
        },
        ("TorchCompileBooster",),
    ),
    "OneDiffNexfortBooster": LegacyNode(
        "Nexfort Booster",
        _OUR_ENGINE.format("nexfort"),
        _FULLGRAPH | {"dynamic": toggle(True, IGNORED), "mode": choice(["default"], IGNORED)} | _DOCS_LINK,
        ("TorchCompileBooster",),
    ),
    "ModelGraphLoader": _graph_loader("Model", _MODEL),
    "VaeGraphLoader": _graph_loader("VAE", _VAE),
    "ControlNetGraphLoader": _graph_loader("ControlNet", _CONTROL_NET),
    "ModelGraphSaver": _graph_saver("Model", _SAMPLES | _MODEL, "unet"),
    "VaeGraphSaver": _graph_saver("VAE", {"images": socket("IMAGE", "The pictures.")} | _VAE, "vae"),
    "ControlNetGraphSaver": _graph_saver("ControlNet", _SAMPLES | _CONTROL_NET, "control_net"),
    "BatchSizePatcher": LegacyNode(
        "Batch Size Patcher", _NO_OP, _MODEL | {"latent_image": socket("LATENT", IGNORED)}, ("MODEL",)
    ),
    "ResolutionSpeedupChecker": LegacyNode("Resolution Speedup Checker", _NO_OP, _SAMPLES, ("LATENT",)),
}
