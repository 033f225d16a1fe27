"""Diffusers pipelines on the same engines, with no ComfyUI."""

from .pipeline import deploy_pipeline, take_reports

__all__ = ["deploy_pipeline", "take_reports"]
