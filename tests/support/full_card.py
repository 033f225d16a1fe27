"""Makes a run find the card full."""

from onediff_comfy.host import memory, pace


def leave_no_room(monkeypatch, *, small_picture):
    """The run's own weights still fit."""
    monkeypatch.setattr(memory, "sampling_activations", lambda latent, dynamic: 1 << 50)
    allow = memory.allow
    monkeypatch.setattr(memory, "allow", lambda *args: allow(*args)._replace(streams=False))
    monkeypatch.setattr(pace, "effective_sms", lambda device: 1 << 50 if small_picture else 0)
