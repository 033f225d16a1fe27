"""Makes a run find the card full."""

from onediff_comfy.host import memory


def leave_no_room(monkeypatch, *, small_picture):
    """The run's own weights still fit."""
    monkeypatch.setattr(memory, "sampling_activations", lambda latent, dynamic: 1 << 50)
    monkeypatch.setattr(memory, "must_stream", lambda room: False)
    monkeypatch.setattr(memory, "_pixels_that_hide_launches", lambda device: 1 << 50 if small_picture else 0)
