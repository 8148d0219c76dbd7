"""PEFT LoRA adapters, which run as side branches of the layers that they adapt."""
