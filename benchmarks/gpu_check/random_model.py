"""Transformers' own model, with random weights."""

from pathlib import Path
from typing import Any

import torch
import transformers


def random_model(folder: Path, device: str) -> Any:
    """In bfloat16, for the config in the folder."""
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
