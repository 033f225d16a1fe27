"""Times whole queues, for `onediff-comfy bench` and for `benchmarks/run.py`."""
