"""Finds and reads checkpoints in every format, and maps their keys onto a model's tensors."""
