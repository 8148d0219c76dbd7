"""PEFT LoRA adapters, which add to the results of the layers that they adapt."""
