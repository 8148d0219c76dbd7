"""Reads the calls of an answer as they arrive."""
