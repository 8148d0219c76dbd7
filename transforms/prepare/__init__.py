"""Adds the inputs and outputs that the engine needs to an exported graph, and puts it in a canonical form."""
