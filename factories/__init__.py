"""Builds models on the meta device, and maps checkpoints onto them."""
