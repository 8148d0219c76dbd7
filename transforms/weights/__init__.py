"""Packs and loads the weights."""
