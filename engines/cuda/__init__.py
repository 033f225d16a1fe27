"""Triton kernels inside CUDA graphs."""
