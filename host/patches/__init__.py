"""How ComfyUI's patches reach recorded code."""
