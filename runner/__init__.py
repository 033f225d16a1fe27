"""Runs workflows without a server, for the command line and for pytest.

Importing the runner does not import torch: ComfyUI has to choose the allocator first.
"""
