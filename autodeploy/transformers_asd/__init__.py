"""Approximate speculative decoding for a model that transformers runs."""
