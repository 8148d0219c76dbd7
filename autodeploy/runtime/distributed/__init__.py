"""Tensor parallelism: the processes that share one target, and the messages that keep them in step."""
