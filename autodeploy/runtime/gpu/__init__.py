"""Runs the step graph on a GPU, as CUDA graphs; see docs/gpu.md."""
