"""Runs requests through a step graph."""
