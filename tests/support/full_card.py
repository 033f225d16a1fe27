"""Makes a run find the card full."""

from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.host import memory


def leave_no_room(monkeypatch, *, small_picture):
    monkeypatch.setattr(memory, "sampling_activations", lambda latent: 1 << 50)
    monkeypatch.setattr(CudaEngine, "needs_room", lambda engine, latent: small_picture)
