"""Simulates a GPU without free VRAM."""

from onediff_comfy.host import pace
from onediff_comfy.host.vram import budget


def leave_no_room(monkeypatch, *, small_picture):
    """Leaves no VRAM for graphs or weight copies. The model's own weights still fit."""
    monkeypatch.setattr(budget, "sampling_activations", lambda latent, dynamic: 1 << 50)
    allow = budget.allow
    monkeypatch.setattr(budget, "allow", lambda *args: allow(*args)._replace(streams=False))
    monkeypatch.setattr(pace, "effective_sms", lambda device: 1 << 50 if small_picture else 0)
