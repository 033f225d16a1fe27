"""Queues workflows in one ComfyUI, with and without our nodes, and compares what comes out."""

import json
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from .workflows import CUSTOM_NODES, OURS, in_fp32, to_prompt

CALLS = []
"""The log to which test patches append each of their calls."""

_ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_MODELS = {
    "ModelSpeedup": "UNet",
    "ControlnetSpeedup": "ControlNet",
    "VaeSpeedup": "VAE",
    "UpscaleModelSpeedup": "Upscaler",
}

_stock_runs = {}
_schemas = {}


def distance(found, wanted):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


def unet_dtype():
    import comfy.model_management

    return comfy.model_management.unet_dtype()


def vae_dtype():
    """Returns the less precise of the VAE's and the UNet's dtypes, since a decoded picture has passed through both."""
    import comfy.model_management as manager

    own = manager.vae_dtype(manager.vae_device(), [torch.bfloat16, torch.float32])
    return max(own, unet_dtype(), key=_ROUNDING.get)


def has_dynamic_vram():
    import comfy

    return getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False)


def tolerance(dtype):
    """Returns the relative error that rounding alone can cause in a result computed in `dtype`."""
    return max(_ROUNDING[dtype], 5e-4 if torch.cuda.is_available() else 0)


def error_limit(stock, reference, floor):
    """The largest distance from the fp32 `reference` that our result may have: twice stock's, or `floor`."""
    return max(floor, 2 * distance(stock, reference))


def uses_half_precision():
    return vae_dtype() != torch.float32


def error_floor():
    """The floor of `error_limit` for any kind of model. It is fp16's tolerance even if a model computes in bf16."""
    return tolerance(torch.float16 if uses_half_precision() else torch.float32)


@contextmanager
def loading_in_fp32(prompt):
    """Yields a copy of `prompt` that loads its denoisers, ControlNets and VAEs anew, in fp32."""
    from comfy.cli_args import args

    with mock.patch.multiple(args, fp32_unet=True, fp32_vae=True, fp16_vae=False, bf16_vae=False):
        again = uuid.uuid4().hex  # An undeclared input changes only the key of ComfyUI's cache.
        yield {key: node | {"inputs": node["inputs"] | {"fp32": again}} for key, node in prompt.items()}


@dataclass
class Run:
    """The results of one queue. It holds no reference to a model."""

    value: torch.Tensor
    reports: list
    statuses: list
    calls: list
    sped_up: set

    def _report(self, model):
        (report,) = (report for report in self.reports if report.model == model)
        return report

    unet = property(lambda self: self._report("UNet"))
    controlnet = property(lambda self: self._report("ControlNet"))
    vae = property(lambda self: self._report("VAE"))

    @property
    def lines(self):
        return [report.line() for report in self.reports]

    @property
    def recordings(self):
        return sum(report.recordings for report in self.reports)

    def assert_all_in_graphs(self, engine):
        assert self.sped_up and {report.model for report in self.reports} == self.sped_up
        for report in self.reports:
            assert report.engine == engine and not report.fallbacks, report.line()
            assert report.replays >= report.in_graphs == report.blocks > 0, report.line()


class Rig:
    def __init__(self, comfyui, engine):
        self.comfyui, self.engine = comfyui, engine
        self._tag = "-" + uuid.uuid4().hex[:6]  # Fresh node ids, so that no test inherits a status.

    def require(self, class_type):
        import nodes
        import pytest

        if class_type not in nodes.NODE_CLASS_MAPPINGS:
            pytest.skip(f"ComfyUI {self.comfyui.version} has no {class_type}")

    def ours(self, workflow):
        return self._run(*self._prompt(workflow, self.engine))

    def stock(self, workflow, *, fresh=False):
        """Runs `workflow` without our nodes. The result is cached between tests, unless `fresh` is set."""
        prompt, output = self._prompt(workflow, None)
        if fresh:
            return self._run(prompt, output)
        key = json.dumps(prompt)
        if key not in _stock_runs:
            _stock_runs[key] = self._run(prompt, output)
        return _stock_runs[key]

    def reference(self, workflow):
        """Runs stock with every model in fp32. In half precision, that drops the models that ComfyUI has cached."""
        if not uses_half_precision():
            return self.stock(workflow)
        prompt, output = self._prompt(workflow, None)
        with loading_in_fp32(prompt) as prompt:
            return self._run(prompt, output)

    def follows(self, *workflows, baseline=None, in_graphs=True, dtype=None, thresholds=False):
        """Queues `workflows` one after another. Each must give stock's result, and its patches stock's calls.

        Each must also differ from the one before it, and the first from `baseline`, by clearly more than it differs
        from stock, so that a dropped or stale change cannot pass. Stock runs first, to stay out of the sequence.
        A function among them is called at that point.
        `thresholds` is for patches that sort or threshold activations, where half precision tips a few decisions.
        Both sides are then compared with fp32, and ours may be twice as far from it as stock's.
        """
        previous = baseline and self.stock(baseline)
        wanted = [None if callable(workflow) else self.stock(workflow) for workflow in workflows]
        dtype = dtype or unet_dtype()
        tips = thresholds and unet_dtype() != torch.float32
        exact = [self.stock(in_fp32(each)) if tips and not callable(each) else None for each in workflows]
        runs = []
        for workflow, stock, reference in zip(workflows, wanted, exact, strict=True):
            if callable(workflow):
                workflow()
                continue
            run, number = self.ours(workflow), len(runs) + 1
            reference = reference or stock
            error = distance(run.value, reference.value)
            limit = error_limit(stock.value, reference.value, tolerance(dtype))
            assert error <= limit, f"queue {number} is {error:.1e} off, over {limit:.1e}: {run.lines}"
            if previous and previous.value.shape == stock.value.shape:
                change = distance(previous.value, stock.value)
                assert change > max((2 if tips else 4) * error, 1e-3), (
                    f"queue {number} changes too little to prove anything"
                )
            assert run.calls == stock.calls
            if in_graphs:
                run.assert_all_in_graphs(self.engine)
            runs.append(run)
            previous = stock
        return runs

    def _prompt(self, workflow, engine):
        if not CUSTOM_NODES.keys() <= _schemas.keys():
            self.comfyui.add_nodes(CUSTOM_NODES)
            _schemas.update(self.comfyui.object_info())
        return to_prompt(workflow, _schemas, engine, self._tag)

    def _run(self, prompt, output):
        for node in prompt.values():
            if node["class_type"].startswith(("VAEDecode", "VAEEncode", "ImageUpscaleWithModel")):
                node["inputs"]["again"] = uuid.uuid4().hex  # Reaches only the key of ComfyUI's cache.
        CALLS.clear()
        with mock.patch.object(self.comfyui, "object_info", lambda: _schemas):  # It takes longer than a tiny run.
            result = self.comfyui.run(prompt, resample=True)
        statuses = [text for node_id, text in result.statuses.items() if node_id.endswith(self._tag)]
        sped_up = {_MODELS[node["class_type"]] for node in prompt.values() if node["class_type"] in OURS}
        return Run(result.output(output), result.reports, statuses, CALLS.copy(), sped_up)
