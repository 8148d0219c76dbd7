"""Runs the step graph on a GPU, as CUDA graphs; see docs/guide/gpu.md."""
