"""LoRA adapters, of which each row may have its own."""
