"""The seams into ComfyUI."""
