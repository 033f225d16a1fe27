"""The kernels' Triton sources. `scripts/kernels` compiles them into `kernels.xz`, and the pack never imports them."""
