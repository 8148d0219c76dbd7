"""Checks and times the engine on a GPU: `python -m benchmarks.gpu_check`."""
