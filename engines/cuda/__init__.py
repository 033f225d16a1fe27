"""Fused kernels inside CUDA graphs."""
