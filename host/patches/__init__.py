"""Passes ComfyUI's patches and `transformer_options` to recorded code."""
