"""Gives the ops that mix tokens what they keep between steps: KV caches and states."""
