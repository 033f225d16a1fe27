"""Times whole prompts, for `onediff-comfy bench` and for `benchmarks/run.py`."""
