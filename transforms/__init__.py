"""Passes over the exported graph, one a file. `pipeline.py` lists them in order."""
