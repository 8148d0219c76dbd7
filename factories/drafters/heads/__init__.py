"""Draft heads: their configs, modules and checkpoints."""
