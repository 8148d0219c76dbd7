"""The multi-token prediction head in a model's own checkpoint: its module, and where its weights are stored."""
