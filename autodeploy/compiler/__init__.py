"""Joins factories, passes and runtime into an engine."""
