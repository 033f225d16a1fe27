"""The hooks into ComfyUI."""
