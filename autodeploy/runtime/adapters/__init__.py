"""The LoRA adapters that requests name: those in memory, and those in the graph's slots."""
