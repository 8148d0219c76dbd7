"""Quantised checkpoints in the Hugging Face layout."""
