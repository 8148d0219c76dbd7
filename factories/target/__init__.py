"""Builds a transformers causal language model on the meta device, and exports it for one token."""
