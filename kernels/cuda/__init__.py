"""CUDA versions of ops, compiled at first use."""
