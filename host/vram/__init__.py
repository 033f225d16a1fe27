"""How much VRAM the engines may hold."""
